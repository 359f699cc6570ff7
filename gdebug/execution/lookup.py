"""Finding a value of a run by name: live, in the history, or not yet loaded."""

from gdebug.backend.executor import Handle
from gdebug.errors import UsageError, suggestion
from gdebug.execution.history import History
from gdebug.execution.machine import State
from gdebug.graph.model import Trait


def find_value(history: History, now: int, state: State, name: str) -> Handle:
    """The latest value of that name, up to the present position."""
    machine, graph = history.machine, state.frames[0].graph
    if name in state.touched:
        return state.touched[name]
    for frame in reversed(state.frames):
        if name in frame.values:
            return frame.values[name]
    for position in range(now, 0, -1):
        if name in history.nodes[position - 1].outputs:
            return history.at(position).touched[name]
    for frame in state.frames:
        value, maker = frame.graph.values.get(name), frame.graph.producers.get(name)
        if maker and Trait.CONSTANT in maker.traits:
            return machine.executor.run_node(maker, {})[0]
        if maker:
            raise UsageError(f'"{name}" is not computed yet: goto("{maker.name}") runs its node.')
        if value and (value.is_constant or not frame.call):
            return machine.read(frame, name)
    for position in range(now, 0, -1):  # a body's input that is no longer needed
        if name in history.nodes[position - 1].inputs:
            return history.at(position).touched[name]
    for value in graph.values.values():
        if value.origin == name and value.name != name:
            handle = find_value(history, now, state, value.name)
            return (
                machine.executor.plain_layout(handle, value.layout, None)
                if value.layout
                else handle
            )
    known = [name for node in graph.walk() for name in node.reads + node.writes]
    if name in known:
        raise UsageError(f'"{name}" belongs to a body that this run has not stepped into.')
    raise UsageError(f'This graph has no value "{name}".' + suggestion(name, known))
