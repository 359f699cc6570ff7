"""Dynamo's guards, in few enough groups to be read."""

import re
from collections import Counter
from collections.abc import Sequence

from gdebug.backends.compile.private.dynamo import RawGuard
from gdebug.graph.model import GuardGroup

_MEANINGS = {
    "TENSOR_MATCH": "Each tensor keeps its dtype, device, shape and strides",
    "CONSTANT_MATCH": "Each keeps its value",
    "EQUALS_MATCH": "Each keeps its value",
    "TYPE_MATCH": "Each keeps its type",
    "ID_MATCH": "Each stays the same object",
    "CLASS_MATCH": "Each stays the same class",
    "MODULE_MATCH": "Each stays the same Python module",
    "CLOSURE_MATCH": "Each stays the same function",
    "FUNCTION_MATCH": "Each stays the same function",
    "BUILTIN_MATCH": "No builtin is replaced",
    "EMPTY_NN_MODULE_HOOKS_DICT": "No hook is added",
    "SEQUENCE_LENGTH": "Each keeps its length",
    "DICT_KEYS_MATCH": "Each dict keeps its keys",
    "DICT_CONTAINS": "Each dict keeps a key",
    "DICT_NOT_CONTAINS": "Each dict still lacks a key",
    "NOT_PRESENT_IN_GENERIC_DICT": "No instance overrides a method",
    "HASATTR": "Each attribute stays present, or absent",
    "DUPLICATE_INPUT": "Each stays the same tensor as another",
    "GRAD_MODE": "Gradients stay on, or off",
    "GLOBAL_STATE": "Autocast, the default dtype and the number of threads stay as they are",
    "DEFAULT_DEVICE": "The default device stays as it is",
    "DETERMINISTIC_ALGORITHMS": "The choice of deterministic algorithms stays as it is",
    "TORCH_FUNCTION_STATE": "No torch function mode is entered",
    "AUTOGRAD_SAVED_TENSORS_HOOKS": "No hook for saved tensors is set",
}
_ALONE = ("TENSOR_MATCH", "CONSTANT_MATCH", "EQUALS_MATCH")
_MOST_ALONE, _LISTED = 16, 3


def _is_of_an_argument(guard: RawGuard) -> bool:
    """These are the guards that fail in practice."""
    is_local = not re.match(
        r"self\b|G\[|___(?!stack)|.*\._(parameters|modules|buffers)\b", guard.name
    )
    is_telling = guard.kind in _ALONE and is_local and not guard.text.endswith("is None")
    return guard.kind == "SHAPE_ENV" or is_telling


def fixes_a_float(guard: RawGuard) -> bool:
    return _is_of_an_argument(guard) and bool(re.search(r"== .*\d(\.\d|e-)", guard.text))


def _readable(text: str) -> str:
    text = re.sub(r"G\['__builtins_dict_+\d*'\]\['([^']*)'\]", r"\1", text)
    text = re.sub(r"G\['(?:__import_)?([^']*)'\]", lambda it: it[1].replace("_dot_", "."), text)
    return re.sub(r"\._(?:modules|parameters|buffers)\['([^']*)'\]", r".\1", text)


def grouped(guards: Sequence[RawGuard]) -> tuple[GuardGroup, ...]:
    alone = list(dict.fromkeys(g.text for g in guards if _is_of_an_argument(g)))[:_MOST_ALONE]
    groups: dict[tuple[str, str], list[RawGuard]] = {}
    for guard in guards:
        groups.setdefault((guard.kind, guard.text * (guard.text in alone)), []).append(guard)
    found = []
    for (kind, own), members in sorted(groups.items(), key=lambda it: (not it[0][1], -len(it[1]))):
        texts = tuple(dict.fromkeys(_readable(guard.text) for guard in members if guard.text))
        common = list(Counter(re.sub(r"\.\d+\b", ".*", text) for text in texts))
        listed = ", ".join(text.partition(" keeps ")[0] for text in common[:_LISTED])
        listed += ", …" * (len(common) > _LISTED)
        meaning = _MEANINGS.get(kind, kind.replace("_", " ").capitalize())
        text = texts[0] if own else f"{meaning}: {listed}" if listed else meaning
        source = next((guard.source for guard in members if guard.source), None)
        found.append(GuardGroup(kind, text, source, len(members), texts))
    return tuple(found)
