"""One builder for every graph, and a lowering for each target that gains from one."""
