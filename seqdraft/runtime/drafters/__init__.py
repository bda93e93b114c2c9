"""The drafters, one file each. `registry.py` names them."""
