"""The precision stage: ONNX Runtime's quantizers and its float16 converter, and trials of them."""
