"""The generation settings of a call: their names and types, and the checks on them."""
