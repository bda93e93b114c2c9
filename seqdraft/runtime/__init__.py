"""The draft-verify loop and its components. This package imports neither a specific backend nor the exporter."""
