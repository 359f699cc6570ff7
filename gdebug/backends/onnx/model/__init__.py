"""Reading, exporting, checking and writing ONNX models."""
