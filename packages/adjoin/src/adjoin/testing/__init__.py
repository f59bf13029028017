"""The conformance suite, and the reference backend."""
