"""The inputs of an ONNX model: the user's, from files, or synthetic."""
