"""ONNX: loading, export, the onnxscript stage and ONNX Runtime."""
