"""An ONNX model as a `Graph`: types, aliases, layouts and source lines."""
