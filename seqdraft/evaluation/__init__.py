"""Measuring a bundle's speed (`bench`) and checking its output (`verify`)."""
