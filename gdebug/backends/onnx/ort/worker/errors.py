"""ONNX Runtime's error messages, as a user can read them."""

import re


def readable(error: BaseException) -> str:
    """ONNX Runtime's message without its C++ file names and signatures."""
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error).strip())
    text = re.sub(r"Load model from \S+ failed:\s*", "", text)
    text = re.sub(r"\S+\.(?:cc|h|cpp):\d+ [^(\n]*\((?:[^()]|\([^()]*\))*\)( const)?", "", text)
    text = re.sub(r"\[with [^\]]*\]", "", text)
    return re.sub(r"\s+", " ", text).strip()[:1500] or type(error).__name__
