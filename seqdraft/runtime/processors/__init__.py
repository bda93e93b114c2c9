"""What the settings allow at each position of an output."""
