"""`check-gpu`: whether a card gives the right results, and how fast."""
