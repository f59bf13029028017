"""`aj.compile`: tracing user code, and knowing when a trace still holds."""
