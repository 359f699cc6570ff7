"""Lines for the end of ONNX Runtime's `__init__.py`, which make its CPU provider pose as CUDA.

Sessions take memory from the driver in `driver.c`, and all that crosses the edge is logged.
"""

import ctypes
import json
import os
import weakref
from types import SimpleNamespace

import onnxruntime as ort

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
driver = ctypes.CDLL("libcuda.so.1")
Value, Session, Binding = ort.OrtValue, ort.InferenceSession, ort.IOBinding
make, to_numpy, from_numpy = Value.__init__, Value.numpy, Value.ortvalue_from_numpy
results = []


def log(event, **facts):
    with open(os.environ["STAND_IN_LOG"], "a") as file:
        print(json.dumps({"event": event, "pid": os.getpid(), **facts}), file=file)


def take(mebibytes):
    log("held", mebibytes=driver.take(mebibytes))


class CardSession(Session):
    def __init__(self, model, options, providers, **more):
        self.asked = dict(it for it in providers or () if isinstance(it, tuple)).get(CUDA)
        if self.asked is not None:
            options.add_session_config_entry("session.disable_cpu_ep_fallback", "0")
        super().__init__(model, options, providers=[CPU], **more)
        if self.asked is not None:
            size = 73 if self.asked.get("use_ep_level_unified_stream") == "1" else 145
            log("session", options=self.asked, workspace=os.getenv("CUBLAS_WORKSPACE_CONFIG"))
            take(size)
            weakref.finalize(self._sess, take, -size)

    def get_providers(self):
        return [CPU] if self.asked is None else [CUDA, CPU]

    def get_provider_graph_assignment_info(self):
        parts, name = super().get_provider_graph_assignment_info(), self.get_providers()[0]
        return [SimpleNamespace(ep_name=name, get_nodes=part.get_nodes) for part in parts]

    def io_binding(self):
        return CardBinding(self)


class CardBinding(Binding):
    def bind_ortvalue_input(self, name, value):
        if not value.on_card:
            log("to card", bytes=value.tensor_size_in_bytes())
        super().bind_ortvalue_input(name, value)

    def bind_output(self, name, kind, index):
        super().bind_output(name)

    def get_outputs_as_ortvaluevector(self):
        made = super().get_outputs_as_ortvaluevector()
        results.extend(made[at].data_ptr() for at in range(len(made)))
        return made


def made_by_card(self, value, *more, **named):
    make(self, value, *more, **named)
    self.on_card = bool(results) and results.pop(0) == value.data_ptr()


def read(self):
    if self.on_card:
        log("to host", bytes=self.tensor_size_in_bytes())
    return to_numpy(self)


def upload(array, kind="cpu", index=0):
    value = from_numpy(array)
    if kind == "cuda":
        value.on_card = True
        log("to card", bytes=array.nbytes)
    return value


def only_from_numpy(self, data):
    raise TypeError("as before 1.26")


Value.__init__, Value.numpy, Value.ortvalue_from_numpy = made_by_card, read, staticmethod(upload)
Value.device_name = lambda self: "cuda" if self.on_card else "cpu"
Value.update_inplace = only_from_numpy
ort.InferenceSession = CardSession
ort.get_available_providers = lambda: [CUDA, CPU]
ort.preload_dlls = lambda: None
ort.create_and_register_allocator_v2 = lambda name, info, options, arena: log("arena", of=name)
