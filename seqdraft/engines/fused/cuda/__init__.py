"""The kernels for NVIDIA GPUs, and compiling, launching and probing them."""
