"""An engine from a saved session, with its model or without."""

import os
import re
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from gdebug.backend.config import Config, GivenInputs
from gdebug.backend.planner import Loop, Plan
from gdebug.backend.request import OpenRequest
from gdebug.backends import registry
from gdebug.backends.digest import first_with_other_constants, is_same_model
from gdebug.engine.analyses import ANALYSES
from gdebug.engine.engine import Engine
from gdebug.engine.inputs import given_inputs
from gdebug.engine.settings import with_changes
from gdebug.errors import Cancelled, GdebugError, InputError, ModelError, UsageError
from gdebug.limits import limits_from
from gdebug.recompute.cards.iteration import OPTIMIZERS
from gdebug.saved import inputs as stored_inputs
from gdebug.saved.archive import Archive
from gdebug.saved.backend import SavedBackend
from gdebug.saved.contents import CONTENTS, Contents
from gdebug.saved.rerecorded import Rerecorded, is_of_version_1

_NAMES_A_FILE = re.compile(
    r"[/\\]|\.(so|dll|dylib|json)\b|(?<![a-z])(path|dir|folder|file|lib)", re.IGNORECASE
)
_PLAIN_INPUTS = (
    "A file holds its inputs as plain tuples, dicts and tensors. If the model needs their own "
    "classes, give them as inputs=."
)
_EXPORTERS = ("onnxscript", "torch")
_COMPILERS = ("onnxruntime", *_EXPORTERS)
_PLACE = ("device", "provider_options")
_OPENING = ("loss", "runtime", "against", "custom_ops", "limits", "parallelize")


def load_engine(path: Any, model: Any, inputs: Any, options: dict[str, Any]) -> Engine:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"load takes the path of a saved session, not {type(path).__name__}.")
    archive = Archive(Path(os.path.expanduser(path)))
    contents = archive.read(Contents, CONTENTS)
    if model is None and (inputs is not None or options):
        raise UsageError("Inputs and options are for a live session: give the model too.")
    given = _saved_inputs(archive, contents) if inputs is None else inputs
    if model is not None and given is None and contents.inputs_digest:
        warnings.warn("The file does not hold the inputs. Give them as inputs=.", stacklevel=3)
    request = OpenRequest(None) if model is None else _request(contents, model, options)
    request.sources.archive = Path(os.path.expanduser(path)).absolute()
    request.sources.inherited = contents.source_fingerprints
    request.sources.lacks_model = model is None
    if model is None:
        if given is None and contents.inputs_digest:
            given = stored_inputs.Withheld(contents.inputs_digest)
        config = _config(archive, contents, GivenInputs(given), False)
        engine = Engine(request, config, SavedBackend(archive, contents, config), has_plan=True)
    else:
        with request.sources.recording():
            config = _config(archive, contents, given_inputs(request, given), True)
        config = with_changes(config, {name: options[name] for name in _PLACE if name in options})
        if "provider_options" not in options:
            _refuse_paths(config)
        try:
            engine = Engine(request, config, has_plan=True)
        except (ModelError, InputError) as error:
            if inputs is None and request.is_pytorch and contents.inputs:
                raise type(error)(f"{error}\n{_PLAIN_INPUTS}") from None
            raise
    try:
        contents = _with_newer_passes(engine, _for_model(engine, archive, contents))
        _restore_choices(engine, contents)
        if model is None or (
            _is_same_run(engine, contents) and _has_same_constants(engine, archive, contents)
        ):
            _restore_results(engine, archive, _without_other_verdicts(engine, contents))
    except BaseException:
        engine.close()
        raise
    return engine


def _refuse_paths(config: Config) -> None:
    """A provider loads the libraries and writes to the folders that its options name."""
    options = config.options.to_dict().get("provider_options", {})
    if any(_NAMES_A_FILE.search(f"{key} {value}") for key, value in options.items()):
        raise UsageError(
            "The file's provider options name files, which are not taken from a file. If you "
            f"trust them, give them again: provider_options={options!r}."
        )


def _saved_inputs(archive: Archive, contents: Contents) -> Any:
    with archive.checking("its inputs are"):
        return contents.inputs and stored_inputs.restore(contents.inputs, archive.raw)


def _config(archive: Archive, contents: Contents, inputs: GivenInputs, is_live: bool) -> Config:
    saved = contents.config
    try:
        options = registry.options_of((saved.target, saved.train))()
        config = Config(saved.target, saved.train, inputs=inputs, options=options)
        config = with_changes(config, {**saved.options, "device": saved.device, "dims": saved.dims})
    except GdebugError as error:
        raise archive.damaged(f"its settings are not valid ({error})") from None
    if (planning := contents.recompute) and (not is_live or planning.optimizer in OPTIMIZERS):
        loop = Loop(planning.optimizer, planning.accumulate, planning.margin)
        config = replace(config, loop=loop)
    return replace(config, recompute=saved.recompute, recompute_level=saved.recompute_level)


def _request(contents: Contents, model: Any, options: dict[str, Any]) -> OpenRequest:
    if name := min(options.keys() - {*_OPENING, *_PLACE}, default=None):
        raise UsageError(f"load takes no {name}=. Load the session, then call configure.")
    if any(stage.replaces_model for stage in contents.stages) and options.get("against") is None:
        raise UsageError("This session compares two models. Give the second as against=.")
    given: dict[str, Any] = {name: options.get(name) for name in _OPENING}
    return OpenRequest(model, limits=limits_from(given.pop("limits")), **given)


def _for_model(engine: Engine, archive: Archive, contents: Contents) -> Contents:
    """In the names of the engine's graph, or an error if that is of another model."""
    snapshot, saved = engine.snapshot(), contents.config
    if is_same_model(contents.model_digest, snapshot.exported.digest()):
        return contents
    snapshot.exported.check_weights()
    if saved.train and snapshot.base.device != saved.device:
        raise UsageError(
            f"This step was recorded for {saved.device}, and has other ops on "
            f"{snapshot.base.device}. Load the file without a model, or debug this one afresh."
        )
    if saved.train:
        old = SavedBackend(archive, contents, snapshot.base)
        graph = old.export(snapshot.base).graph
        if is_of_version_1(graph) and snapshot.exported.digest_of(graph) == contents.model_digest:
            plain = snapshot.under(contents.settings[0].disabled, Plan())
            optimized = old.optimize(plain.config).graph, plain.graph("optimized")
            step = Rerecorded((graph, snapshot.exported.graph), optimized)
            return _carried(engine, contents, step)
    why = "the hash of its ops and weights differs"
    other = _other_version(engine, contents, _EXPORTERS)
    if engine.request.is_pytorch and (other or "torch" not in contents.versions):
        other = other or "The file does not say which torch it is from"
        why += f". {other}, and another version can export even the same code as other ops"
    raise _another_model(contents, why)


def _other_version(engine: Engine, contents: Contents, packages: tuple[str, ...]) -> str:
    """A clause on the first of these that has changed since the file was saved, else ''."""
    now = engine.snapshot().backend.info.versions()
    for name, saved in contents.versions.items():
        if name.startswith(packages) and now.get(name, saved) != saved:
            return f"The file is from {name} {saved}, and this is {now[name]}"
    return ""


def _another_model(contents: Contents, why: str) -> ModelError:
    return ModelError(
        f"This is not the model that was saved ({contents.title}): {why}. Load the file without a "
        "model, or debug this one afresh."
    )


def _has_same_constants(engine: Engine, archive: Archive, contents: Contents) -> bool:
    """The hash leaves out the constants of PyTorch's ops, since they follow the inputs' sizes."""
    now = engine.snapshot()
    if now.base.target == "onnx":
        return True
    live, saved = now.exported.graph, SavedBackend(archive, contents, now.base)
    node = first_with_other_constants(saved.export(now.base).graph, live)
    why = node and f'its node "{node}" has other constants'
    if not why and contents.constants_digest not in (None, now.exported.constants_digest()):
        why = "it makes other constant tensors"
    if why:
        is_same_torch = contents.versions.get("torch") == now.backend.info.versions().get("torch")
        if live.tracing or (is_same_torch and not now.exported.notices):
            raise _another_model(contents, why)
        warnings.warn(  # as in a trace, which holds the numbers that its one run drew
            f"The saved results are left out, since the model differs from the file: {why}.",
            stacklevel=4,
        )
    if live.tracing and live.tracing.breaks:
        warnings.warn(
            "The Python that runs at a graph break was not compared with the saved model's. If it "
            "has changed, the saved results do not hold: compute them again in a new session.",
            stacklevel=4,
        )
    return not why


def _carried(engine: Engine, contents: Contents, step: Rerecorded) -> Contents:
    contents, lost = step.carried(contents)
    if step.other_ops:
        warnings.warn(
            "The model has the saved weights, but its forward pass differs from the saved one in "
            f"{', '.join(step.other_ops[:8])}. Its code, or the way it is recorded, has changed.",
            stacklevel=5,
        )
    if lost:
        warnings.warn(
            f"The step is now recorded as other nodes, so this is left out: {', '.join(lost[:8])}. "
            "The file shows it when it is loaded without a model.",
            stacklevel=5,
        )
    saved = contents.config
    engine.set_plan((saved.target, saved.train), saved.recompute, saved.recompute_level)
    return contents


def _with_newer_passes(engine: Engine, contents: Contents) -> Contents:
    """A pass that the file does not know has its default in each of its settings."""
    saved = {info.name for stage in contents.stages for info in stage.passes}
    off = {p.name for p in engine.snapshot().passes if p.name not in saved and not p.default}
    settings = (replace(each, disabled=each.disabled | off) for each in contents.settings)
    return replace(contents, settings=tuple(settings))


def _is_same_run(engine: Engine, contents: Contents) -> bool:
    """Version 1 hashed the inputs as they were given, and not as they were bound."""
    now = engine.snapshot()
    forms = stored_inputs.inputs_used(engine.request, now), now.base.inputs.data
    is_same_input = any(stored_inputs.flatten(form)[2] == contents.inputs_digest for form in forms)
    is_known = contents.inputs_digest != stored_inputs.UNKNOWN
    saved, options = contents.config, now.base.options.to_dict()
    is_same_place = now.base.device == saved.device and (
        options.get("provider_options", {}) == saved.options.get("provider_options", {})
    )
    return is_known and is_same_input and is_same_place


def _restore_choices(engine: Engine, contents: Contents) -> None:
    engine.switch(contents.switches)
    engine.cursor.selection = contents.selection
    engine.cursor.next_breakpoints = contents.breakpoints
    now = engine.snapshot()
    for setting in reversed(contents.settings):
        engine.results.visit(now.under(setting.disabled, setting.recompute).config)
    known = {info.name for info in now.passes}
    saved = (info.name for stage in contents.stages for info in stage.passes)
    if missing := [name for name in saved if name not in known]:
        warnings.warn(
            f"The saved session had passes that this one lacks: {', '.join(missing[:8])}.",
            stacklevel=4,
        )


def _without_other_verdicts(engine: Engine, contents: Contents) -> Contents:
    """A verdict on another build would be saved, and shown, beside this build's graphs."""
    other = _other_version(engine, contents, _COMPILERS)
    names = {result.name for setting in contents.settings for result in setting.results}
    lost = [name for name, analysis in ANALYSES.items() if name in names and analysis.is_verdict]
    if not (other and lost):
        return contents
    warnings.warn(
        f"{other}, so its {'(), '.join(lost)}() is left out. The file shows that without a model.",
        stacklevel=4,
    )
    settings = (
        replace(each, results=tuple(r for r in each.results if r.name not in lost))
        for each in contents.settings
    )
    return replace(contents, settings=tuple(settings))


def _restore_results(engine: Engine, archive: Archive, contents: Contents) -> None:
    now = engine.snapshot()
    for setting in contents.settings:
        own = now.under(setting.disabled, setting.recompute)
        for saved in setting.results:
            analysis = ANALYSES.get(saved.name)
            if analysis is None or analysis.record is None:
                raise archive.damaged(f'it holds a result of the unknown kind "{saved.name}"')
            record: Any = archive.decode(analysis.record, saved.record, CONTENTS)
            try:
                value = analysis.restore(engine.question(saved.name, own, saved.graph), record)
            except (Cancelled, ModelError):
                raise
            except GdebugError:  # this installation's optimizer fails on that setting
                value = None
            if value is not None:
                engine.store(saved.name, own, saved.graph, value, saved.parameters)
            else:
                warnings.warn(
                    f"The saved {saved.name}() is of another graph than this installation builds, "
                    "and is left out.",
                    stacklevel=4,
                )
