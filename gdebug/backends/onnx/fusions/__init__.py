"""The two stages that fuse a transformer's blocks into ONNX Runtime's own ops."""
