"""The bundle's format: all that export and runtime share. docs/bundle.md describes it."""
