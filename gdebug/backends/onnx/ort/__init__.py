"""ONNX Runtime: its builds, its worker process, and running graphs on it."""
