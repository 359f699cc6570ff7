"""Recording the ops of one eager run, for a model that cannot be exported."""

import linecache
import operator
import sys
from collections.abc import Sequence
from functools import partial
from types import FrameType
from typing import Any

import torch
import torch.utils.weak
from torch import fx

from gdebug.backends.frames import is_framework
from gdebug.backends.torch.capture import Captured, hold
from gdebug.backends.torch.modules import Call, borrowed, tensors_in
from gdebug.backends.torch.private import TorchDispatchMode
from gdebug.backends.torch.shapes import FORM, forms_of

_DEEPEST_STACK = 6


def trace(module: torch.nn.Module, call: Call) -> Captured:
    """The module must already be on the device of the inputs."""
    given, call = call.tensors(), call.copy()
    recorder = _Recorder(module, sys._getframe())
    names = list(call.kwargs) if len(call.kwargs) == len(given) else []
    inputs = {}
    for at, (tensor, original) in enumerate(zip(call.tensors(), given, strict=True)):
        node = recorder.graph.placeholder(names[at] if names else f"input_{at}")
        node.meta[FORM] = forms_of(tensor, [])
        recorder.note(tensor, node)
        inputs[node.name] = original
    with borrowed(module):
        for name, part in module.named_modules():
            if name and not isinstance(part, torch.jit.ScriptModule):
                part.register_forward_pre_hook(partial(recorder.enter, name))
                part.register_forward_hook(recorder.leave, always_call=True)
        with torch.no_grad(), recorder:
            outputs = tensors_in(module(*call.args, **call.kwargs))
    recorder.graph.output(tuple(map(recorder.node_of, outputs)))
    return Captured(fx.GraphModule(recorder.root, recorder.graph), inputs)


class _Recorder(TorchDispatchMode):
    def __init__(self, module: torch.nn.Module, caller: FrameType) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph, self.root, self._caller = fx.Graph(), torch.nn.Module(), caller
        self._paths = {
            id(t): path for path, t in (*module.named_parameters(), *module.named_buffers())
        }
        self._nodes: Any = torch.utils.weak.WeakIdKeyDictionary()
        self._scopes: list[str] = []

    def enter(self, name: str, *_: Any) -> None:
        self._scopes.append(name)

    def leave(self, *_: Any) -> None:
        self._scopes.pop()

    def note(self, result: Any, node: fx.Node) -> None:
        if isinstance(result, torch.Tensor):
            self._nodes[result] = node
        for at, item in enumerate(result) if isinstance(result, list | tuple) else ():
            self.note(item, self.graph.call_function(operator.getitem, (node, at)))

    def node_of(self, item: Any) -> Any:
        if isinstance(item, list | tuple):
            return [self.node_of(inner) for inner in item]
        if not isinstance(item, torch.Tensor):
            return item
        if item not in self._nodes:
            path = self._paths.get(id(item))
            kept = item if path else item.clone()  # the model may go on to write to it
            self._nodes[item] = hold(
                self.graph, self.root, f"p_{path}" if path else "constant", kept, path
            )
        return self._nodes[item]

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        wired = (
            tuple(map(self.node_of, args)),
            {key: self.node_of(item) for key, item in kwargs.items()},
        )
        result = func(*args, **kwargs)
        node = self.graph.call_function(func, *wired, name=func.__name__.partition(".")[0])
        flat = (
            x
            for item in (*args, *kwargs.values())
            for x in (item if isinstance(item, list | tuple) else [item])
        )
        fed = {self._nodes[x]: x for x in flat if isinstance(x, torch.Tensor)}
        node.meta["gdebug_seen"] = node.meta[FORM] = forms_of(
            result, [fed[n] for n in node.all_input_nodes]
        )
        node.meta["nn_module_stack"] = {scope: (scope, "") for scope in self._scopes}
        node.meta["stack_trace"] = self._stack()
        self.note(result, node)
        return result

    def _stack(self) -> str:
        frames: list[str] = []
        frame: FrameType | None = sys._getframe(2)
        while frame is not None and frame is not self._caller and len(frames) < _DEEPEST_STACK:
            file, line = frame.f_code.co_filename, frame.f_lineno
            if not is_framework(file):
                frames.append(
                    f'File "{file}", line {line}, in f\n    {linecache.getline(file, line).strip()}'
                )
            frame = frame.f_back
        return "\n".join(reversed(frames))
