"""Our own kernels: a faster way to run some of the graphs, on the same tensors."""
