"""The kernels on a CPU, in C: an int8 model, and the twin of an fp32 one."""
