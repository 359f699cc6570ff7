"""The options with which a command opens a model."""

import warnings
from typing import Any

import click
from click.core import ParameterSource

import gdebug
from gdebug.backend.options import Option
from gdebug.backends import registry
from gdebug.backends.onnx.ort import installs
from gdebug.flags import flag_of, parse_dims


def _flag_for(name: str, option: Option) -> Any:
    if option.kind == "pairs":
        return click.option(flag_of(name), multiple=True, help=option.help)
    if option.kind == "flag":
        return click.option(flag_of(name), is_flag=True, help=option.help)
    default = None if option.kind == "names" else option.default
    return click.option(flag_of(name), default=default, show_default=True, help=option.help)


_OPTIONS = registry.options_of(("onnx", False)).declared()
_INPUTS = "An .npz or .npy file, or a folder of .pb files. Else made up."
_OPENING = (
    click.option("--against", help="A second ONNX model to compare with, in place of optimizing."),
    click.option("--device", default="cpu", show_default=True, help="cpu, cuda:N or any provider."),
    click.option("--runtime", help="A name from `gdebug runtimes`, or a folder."),
    click.option("--custom-ops", multiple=True, help="An ONNX Runtime custom-op library."),
    click.option("--limits", multiple=True, help="Other limits, as nodes=900000,depth=40."),
    click.option("--dims", multiple=True, help="Sizes for made-up inputs, as batch=8,seq=128."),
    *(_flag_for(name, option) for name, option in _OPTIONS.items()),
    click.option(
        "--enable", multiple=True, help="A pass or stage to switch on, such as onnxscript."
    ),
    click.option("--disable", multiple=True, help="A pass or stage to switch off."),
)


def opening_options(function: Any) -> Any:
    return click.option("--inputs", help=_INPUTS)(model_options(function))


def model_options(function: Any) -> Any:
    """All but `--inputs`."""
    for option in reversed(_OPENING):
        function = option(function)
    return function


def given_options(options: dict[str, Any]) -> list[str]:
    """The names of those that the command line has."""
    source_of = click.get_current_context().get_parameter_source
    return [name for name in options if source_of(name) is not ParameterSource.DEFAULT]


def debug_keywords(options: dict[str, Any]) -> dict[str, Any]:
    """What the command line asks of `debug`, as plain values."""
    known = ("inputs", "against", "device", "runtime", "custom_ops", "dims", "limits", *_OPTIONS)
    keywords = {name: options[name] for name in given_options(options) if name in known}
    for name, example in (("dims", "batch=8"), ("limits", "nodes=900000")):
        if name in keywords:
            keywords[name] = parse_dims(keywords[name], example)
    return keywords


def show_notices(session: "gdebug.Session") -> None:
    from gdebug.session import engine_of

    for notice in engine_of(session).snapshot().exported.notices:
        if notice != installs.NO_RUNTIME:  # that is an error later on
            click.echo(f"gdebug: {notice}", err=True)


def open_session(model: str, options: dict[str, Any], is_quiet: bool = False) -> "gdebug.Session":
    with warnings.catch_warnings(action="ignore"):
        session = gdebug.debug(model, **debug_keywords(options))
    if not is_quiet:
        show_notices(session)
    try:
        session.passes.enable(*options["enable"])
        session.passes.disable(*options["disable"])
    except BaseException:
        session.close()
        raise
    return session
