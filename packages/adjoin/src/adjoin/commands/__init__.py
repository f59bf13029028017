"""The commands of `python -m adjoin`. Each module has `configure(parser)` and `run(arguments)`."""
