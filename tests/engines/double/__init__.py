"""Strict stand-ins for NVIDIA's driver, TensorRT's runtime and ONNX Runtime's CUDA provider.

They run the same ONNX graph on the CPU, at the addresses that were bound, and raise `Breach` where a
caller breaks a rule that the vendors document. They show that our side keeps those rules, and nothing
about a real GPU's kernels or speed.
"""
