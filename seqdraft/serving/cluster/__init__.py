"""Everything that runs on Ray, which is for more than one machine."""
