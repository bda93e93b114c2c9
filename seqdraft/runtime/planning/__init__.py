"""Which drafter to ask, and how much of its draft to verify."""
