"""Small built-in models that need no download. The ONNX ones need no PyTorch either."""

from gdebug.examples.onnx_models import faulty_fusion, hidden_nan, outlier_layer, small_cnn

__all__ = ["faulty_fusion", "hidden_nan", "outlier_layer", "small_cnn"]
