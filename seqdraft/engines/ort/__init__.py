"""ONNX Runtime, on the CPU and on its CUDA provider."""
