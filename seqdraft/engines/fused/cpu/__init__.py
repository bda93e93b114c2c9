"""The kernels on a CPU, in C: a model in fp32 or int8, and the twin."""
