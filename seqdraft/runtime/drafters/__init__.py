"""The drafters, one file each. `speculation/registry.py` gives them their names."""
