"""Logits processors and stopping criteria: what the settings allow at each position of an output."""
