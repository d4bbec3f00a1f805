"""Write a model as ONNX."""
