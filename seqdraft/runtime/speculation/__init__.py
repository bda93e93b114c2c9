"""The speculator, which chooses drafters and draft lengths, and the loading of a call's drafters."""
