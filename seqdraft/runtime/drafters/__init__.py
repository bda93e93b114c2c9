"""The drafters, one file each. `choice.py` registers them."""
