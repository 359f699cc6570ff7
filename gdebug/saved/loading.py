"""`gdebug.load`."""

import os
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from gdebug.api import debug
from gdebug.backend.protocol import Backend, Spec
from gdebug.errors import GdebugError, ModelError, UsageError
from gdebug.graph.model import Graph
from gdebug.memory.report import Memory
from gdebug.saved import inputs as stored_inputs
from gdebug.saved.archive import Archive
from gdebug.saved.backend import SavedBackend
from gdebug.saved.contents import Contents, Findings, SavedMemory
from gdebug.saved.saving import CONTENTS
from gdebug.session import Session


def load(
    path: str | os.PathLike[str], model: Any = None, inputs: Any = None, **options: Any
) -> Session:
    """Open what `Session.save` wrote: its graphs, choices, breakpoints and results.

    That takes neither the model nor PyTorch, and runs no code from the file.

    Args:
        path: The saved session.
        model: The model that was saved, which is checked by hash. The session is then live.
        inputs: As for `debug`. The default is the saved ones. With others, or on another device,
            the saved results are dropped.
        options: What `debug` was given that a file cannot hold, such as `loss`, `runtime` and
            `against`; or another `device`.
    """
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"load takes the path of a saved session, not {type(path).__name__}.")
    archive = Archive(Path(os.path.expanduser(path)))
    contents = archive.read(Contents, CONTENTS)
    if model is None and (inputs is not None or options):
        raise UsageError("Inputs and options are for a live session: give the model too.")
    given = _saved_inputs(archive, contents) if inputs is None else inputs
    if model is not None and given is None and contents.inputs_digest:
        warnings.warn("The file does not hold the inputs. Give them as inputs=.", stacklevel=2)
    if model is None:
        backend = cast(Backend, SavedBackend(archive, contents))
        session = Session(
            lambda _: backend, contents.spec, (), contents.is_pair, None, given, live=False
        )
    else:
        session = _live(contents, model, given, options)
    try:
        _restore_choices(session, contents)
        if model is None or _is_same_run(session, contents, given):
            _restore_results(session, contents)
    except BaseException:
        session.close()
        raise
    return session


def _saved_inputs(archive: Archive, contents: Contents) -> Any:
    try:
        return contents.inputs and stored_inputs.restore(contents.inputs, archive.raw)
    except (TypeError, ValueError, KeyError, AttributeError, RecursionError) as error:
        raise archive.damaged(f"its inputs are not valid ({error})") from None


def _live(contents: Contents, model: Any, inputs: Any, options: dict[str, Any]) -> Session:
    spec = replace(contents.spec, device=options.pop("device", contents.spec.device))
    for name in options.keys() - {"loss", "runtime", "against", "custom_ops", "limits"}:
        raise UsageError(f"load takes no {name}=. Load the session, then call configure.")
    if contents.is_pair and options.get("against") is None:
        raise UsageError("This session compares two models. Give the second as against=.")
    opening = {name: getattr(spec, name) for name in ("target", "train", "device", "precision")}
    session = debug(model, inputs, dims=dict(spec.dims), **opening, **options)
    try:
        session._base = session._settle(spec)
        if session._backend.digest(session._spec) != contents.model_digest:
            if spec.train and spec.device != contents.spec.device:
                raise UsageError(
                    f"This step was recorded for {contents.spec.device}, and has other ops on "
                    f"{spec.device}. Load the file without a model, or debug this one afresh."
                )
            raise ModelError(
                f"This is not the model that was saved ({contents.title}): the hash of its ops "
                "and weights differs. Load the file without a model, or debug this one afresh."
            )
    except BaseException:
        session.close()
        raise
    return session


def _is_same_run(session: Session, contents: Contents, inputs: Any) -> bool:
    is_same_device = session._base.device == contents.spec.device
    digest = stored_inputs.flatten(inputs)[2]
    return is_same_device and digest == contents.inputs_digest != stored_inputs.UNKNOWN


def _restore_choices(session: Session, contents: Contents) -> None:
    session._base = replace(session._base, recompute=contents.spec.recompute)
    session.passes._choices = dict(contents.choices)
    session._selected, session._inherited = contents.selection, contents.breakpoints
    spec = session._spec
    session._seen = dict.fromkeys(
        replace(spec, disabled=setting.disabled, recompute=setting.recompute)
        for setting in reversed(contents.settings)
    )
    if missing := [info.name for info in contents.passes if info.name not in session.passes]:
        warnings.warn(
            f"The saved session had passes that this one lacks: {', '.join(missing[:8])}.",
            stacklevel=3,
        )


def _restore_results(session: Session, contents: Contents) -> None:
    _restore_findings(session, session._spec, "exported", contents.exported_findings)
    for setting in reversed(contents.settings):
        if setting.findings != Findings():
            spec = replace(session._spec, disabled=setting.disabled, recompute=setting.recompute)
            _restore_findings(session, spec, "optimized", setting.findings)


def _restore_findings(session: Session, spec: Spec, side: str, findings: Findings) -> None:
    try:
        graph = (
            session.exported if side == "exported" else session._optimizer.get(spec).result.graph
        )
    except GdebugError:  # blame has an answer for that too
        graph = session.exported
    found: dict[str, Any] = {"compare": findings.compare}
    if (blame := findings.blame) is not None:
        found["blame"] = replace(
            blame, node=blame.node and graph.by_name.get(blame.node.name, blame.node)
        )
    if (profile := findings.profile) and all(t.name in graph.by_name for t in profile.nodes):
        found["profile"] = replace(profile, graph=graph)
    found["memory"] = findings.memory and _memory(graph, findings.memory)
    for name, result in found.items():
        if result is not None:
            session._results.keep(name, spec, side, result)


def _memory(graph: Graph, saved: SavedMemory) -> Memory:
    sizes = {name: saved.sizes.get(name, value.nbytes) for name, value in graph.values.items()}
    memory = Memory(graph, sizes)
    memory._measured = {False: saved.reuse_off, True: saved.reuse_on}
    return memory
