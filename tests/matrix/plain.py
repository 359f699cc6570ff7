"""A plain session, in a process that has the build under test: `plain.py FOLDER DISABLED...`."""

import sys
from pathlib import Path

import numpy as np
import onnxruntime as ort

folder = Path(sys.argv[1])
options = ort.SessionOptions()
options.log_severity_level = 4
options.optimized_model_filepath = str(folder / "plain.onnx")
session = ort.InferenceSession(folder / "model.onnx", options, disabled_optimizers=sys.argv[2:])
np.save(folder / "y.npy", session.run(None, dict(np.load(folder / "inputs.npz")))[0])
print(ort.__version__)
