"""What runs in the worker process. It needs only onnxruntime and numpy."""
