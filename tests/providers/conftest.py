import pytest


@pytest.fixture(scope="module")
def build(openvino):
    """The folder of onnxruntime-openvino."""
    return next(openvino.glob("runtimes/*/openvino-1.24.1"))
