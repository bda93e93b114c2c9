"""Generating from whole documents: the prose goes through the model, and everything else stays as it is."""
