"""Recording the ops of one eager run, for a model that cannot be exported."""

import linecache
import operator
import sys
from collections.abc import Iterable, Sequence
from functools import partial
from types import FrameType
from typing import Any

import torch
import torch.utils.weak
from torch import fx

from gdebug.backends.aten.capture import OF_ARGUMENT, Captured, hold
from gdebug.backends.aten.shapes import FORM, forms_of
from gdebug.backends.frames import is_framework
from gdebug.backends.pytorch.arguments import tensors_inside
from gdebug.backends.pytorch.gpu import asserts
from gdebug.backends.pytorch.modules import Call, borrowed, tensors_in
from gdebug.backends.pytorch.private import TorchDispatchMode, generator_id
from gdebug.backends.pytorch.randomness import OwnGenerator

_DEEPEST_STACK = 6


def trace(module: torch.nn.Module, call: Call) -> Captured:
    """The module must already be on the device of the inputs."""
    given, call = call.tensors(), call.copy()
    recorder = Recorder(module, sys._getframe())
    names = list(call.kwargs) if len(call.kwargs) == len(given) else []
    inputs = {}
    for at, (tensor, original) in enumerate(zip(call.tensors(), given, strict=True)):
        inputs[recorder.add_input(names[at] if names else f"input_{at}", tensor)] = original
    with borrowed(module, call) as state:
        recorder.name_arguments(tensors_inside(state.arguments))
        recorder.follow_scopes(module)
        with torch.no_grad(), asserts.checking(module, given), recorder:
            outputs = tensors_in(module(*call.args, **call.kwargs))
    recorder.graph.output(tuple(map(recorder.node_of, outputs)))
    return Captured(fx.GraphModule(recorder.root, recorder.graph), inputs)


class Recorder(TorchDispatchMode):
    def __init__(self, module: torch.nn.Module, caller: FrameType) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph, self.root, self._caller = fx.Graph(), torch.nn.Module(), caller
        self._paths = {
            id(t): path for path, t in (*module.named_parameters(), *module.named_buffers())
        }
        self._nodes: Any = torch.utils.weak.WeakIdKeyDictionary()
        self._arguments: dict[int, str] = {}
        self._scopes: list[str] = []
        self._generators: dict[int, torch.Generator] = {}

    def add_input(self, name: str, tensor: torch.Tensor) -> str:
        node = self.graph.placeholder(name + "_" * (name in self._paths.values()))
        node.meta.update({FORM: forms_of(tensor, []), "gdebug_grad": tensor.requires_grad})
        self.note(tensor, node)
        return node.name

    def name_arguments(self, inside: Iterable[tuple[str, torch.Tensor]]) -> None:
        self._arguments = {id(t): path for path, t in inside if id(t) not in self._paths}

    def follow_scopes(self, module: torch.nn.Module) -> None:
        """The module must be borrowed, so that the hooks go again."""
        for name, part in module.named_modules():
            if name and not isinstance(part, torch.jit.ScriptModule):
                part.register_forward_pre_hook(partial(self.enter, name))
                part.register_forward_hook(self.leave, always_call=True)

    def enter(self, name: str, *_: Any) -> None:
        self._scopes.append(name)

    def leave(self, *_: Any) -> None:
        self._scopes.pop()

    def note(self, result: Any, node: fx.Node) -> None:
        if isinstance(result, torch.Tensor):
            self._nodes[result] = node
        for at, item in enumerate(result) if isinstance(result, list | tuple) else ():
            picked = self.graph.call_function(
                operator.getitem, (node, at), name=f"{node.name}_out{at}"
            )
            picked.meta[FORM] = forms_of(item, [item])
            self.note(item, picked)

    def node_of(self, item: Any) -> Any:
        if isinstance(item, list | tuple):
            return [self.node_of(inner) for inner in item]
        if isinstance(item, torch.Generator):  # runs must not move the model's own
            key = generator_id(item)
            return self._generators.setdefault(key, OwnGenerator.like(item))
        if not isinstance(item, torch.Tensor):
            return item
        if item not in self._nodes:
            self._nodes[item] = self._hold(item)
        return self._nodes[item]

    def _hold(self, tensor: torch.Tensor) -> fx.Node:
        path = self._paths.get(id(tensor)) or self._arguments.get(id(tensor))
        kept = tensor if path else tensor.clone()  # the model may go on to write to it
        node = hold(self.graph, self.root, f"p_{path}" if path else "constant", kept, path)
        node.meta[OF_ARGUMENT] = id(tensor) in self._arguments
        return node

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return self.record(func, args, kwargs or {})[0]

    def record(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], name: str | None = None
    ) -> tuple[Any, fx.Node]:
        """Make a call, and add its node."""
        wired = (
            tuple(map(self.node_of, args)),
            {key: self.node_of(item) for key, item in kwargs.items()},
        )
        result = func(*args, **kwargs)
        node = self.graph.call_function(func, *wired, name=name or func.__name__.partition(".")[0])
        flat = (
            x
            for item in (*args, *kwargs.values())
            for x in (item if isinstance(item, list | tuple) else [item])
        )
        fed = {self._nodes[x]: x for x in flat if isinstance(x, torch.Tensor)}
        node.meta["gdebug_seen"] = node.meta[FORM] = forms_of(
            result, [fed[n] for n in node.all_input_nodes]
        )
        node.meta.update(self._place())
        self.note(result, node)
        return result, node

    def _place(self) -> dict[str, Any]:
        scopes = {scope: (scope, "") for scope in self._scopes}
        return {"nn_module_stack": scopes, "stack_trace": self._stack()}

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
