"""`aj.save` and `aj.load`. docs/files.md describes the format, which every later release must still read."""
