"""One folder for each framework. Only these import torch, onnx or onnxruntime."""
