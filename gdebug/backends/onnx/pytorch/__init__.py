"""PyTorch models as origins of ONNX ones, with what they give in eager mode."""
