"""The gradient graph that onnxruntime-training builds, and its memory optimizer."""
