"""The forms that are faster on ONNX Runtime's CPU provider."""
