"""The `gdebug` command."""

import json
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

import gdebug
from gdebug.backends import registry
from gdebug.backends.onnx.ort import installs
from gdebug.cli import lab
from gdebug.errors import GdebugError
from gdebug.flags import flag_of, parse_dims, parse_limits
from gdebug.tables import Row, Table

AGREES, DIFFERS, COULD_NOT_RUN = 0, 1, 2
_EXPECTED = (GdebugError, OSError, MemoryError)


def _message(error: BaseException) -> str:
    return "Memory ran out." if isinstance(error, MemoryError) else str(error)


class _Main(click.Group):
    """Whatever is not a command is the model to open."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not args or args[0] not in (*self.commands, "--help", "-h", "--version"):
            args = ["open", *args]
        return super().parse_args(ctx, args)


@click.group(cls=_Main, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(gdebug.__version__, prog_name="gdebug")
def command() -> None:
    """See and debug what compilers do to a neural network.

    \b
    gdebug               JupyterLab on a copy of the tutorials
    gdebug model.onnx    JupyterLab with that model open
    gdebug saved.gdebug  JupyterLab with that saved session open

    In a notebook: `%load_ext gdebug`, then `%gdebug model x`.
    """


@command.command("open", context_settings={"ignore_unknown_options": True})
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[MODEL] [JUPYTER OPTIONS]")
def open_(arguments: tuple[str, ...]) -> None:
    """Start JupyterLab on a model, or on the tutorial. This is the default."""
    if arguments and not arguments[0].startswith("-"):
        lab.launch(lab.notebook_for(Path(arguments[0])), arguments[1:])
    else:
        lab.launch(lab.copy_tutorials(), arguments)


_OPTIONS = registry.options_of(("onnx", False)).declared()
_OPENING = (
    click.option("--inputs", help="An .npz or .npy file, or a folder of .pb files. Else made up."),
    click.option("--against", help="A second ONNX model to compare with, in place of optimizing."),
    click.option("--device", default="cpu", show_default=True, help="cpu, cuda, cuda:N or webgpu."),
    click.option("--runtime", help="A name from `gdebug runtimes`, or a folder."),
    click.option("--custom-ops", multiple=True, help="An ONNX Runtime custom-op library."),
    click.option("--limits", multiple=True, help="Other limits, as nodes=900000,depth=40."),
    click.option("--dims", multiple=True, help="Sizes for made-up inputs, as batch=8,seq=128."),
    *(
        click.option(flag_of(name), default=option.default, show_default=True, help=option.help)
        for name, option in _OPTIONS.items()
    ),
    click.option(
        "--enable", multiple=True, help="A pass or stage to switch on, such as onnxscript."
    ),
    click.option("--disable", multiple=True, help="A pass or stage to switch off."),
)


def _opening_options(function: Any) -> Any:
    for option in reversed(_OPENING):
        function = option(function)
    return function


def _open(model: str, options: dict[str, Any]) -> "gdebug.Session":
    opening = {name: options[name] for name in ("inputs", "against", "device", "runtime")}
    opening |= {"custom_ops": options["custom_ops"], "limits": parse_limits(options["limits"])}
    source_of = click.get_current_context().get_parameter_source
    opening |= {n: options[n] for n in _OPTIONS if source_of(n) is not ParameterSource.DEFAULT}
    with warnings.catch_warnings(action="ignore"):  # a missing runtime is an error later on
        session = gdebug.debug(model, dims=parse_dims(options["dims"]), **opening)
    try:
        session.passes.enable(*options["enable"])
        session.passes.disable(*options["disable"])
    except BaseException:
        session.close()
        raise
    return session


@command.command()
@click.argument("model")
@_opening_options
@click.option("--atol", type=float, help="Absolute tolerance, in place of the defaults.")
@click.option("--rtol", type=float, help="Relative tolerance, in place of the defaults.")
@click.option("--repro", help="A folder for a minimal reproduction, if a pass is at fault.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
def check(model: str, as_json: bool, **options: Any) -> int:
    """Check that optimizing a model keeps its outputs, and name the pass if it does not.

    Exits with 0 if they agree, 1 if they differ, and 2 if the check could not run.
    """
    try:
        found = _blame(model, options)
    except _EXPECTED as error:
        if not as_json:
            raise
        click.echo(json.dumps({"ok": False, "error": _message(error)}, indent=2))
        return COULD_NOT_RUN
    is_fine = found.symptom == "none"
    click.echo(json.dumps({"ok": is_fine, **found.to_dict()}, indent=2) if as_json else str(found))
    return AGREES if is_fine else COULD_NOT_RUN if found.unoptimized else DIFFERS


def _blame(model: str, options: dict[str, Any]) -> "gdebug.Blame":
    with _open(model, options) as session:
        found = session.blame(atol=options["atol"], rtol=options["rtol"])
        if options["repro"] and found.passes:
            click.echo(found.save_repro(options["repro"]), err=True)
        return found


@command.command()
@click.argument("model")
@click.option("-o", "--output", help="The page to write. The default is MODEL's name with .html.")
@_opening_options
@click.option("--source/--no-source", default=True, help="Include source lines, or leave them out.")
@click.option("--run/--no-run", default=True, help="Compare, blame and profile, or only draw.")
def report(model: str, output: str | None, source: bool, run: bool, **options: Any) -> None:
    """Write the debugger for a model, or for a saved session, as one page that works offline."""
    is_saved = model.lower().endswith(".gdebug")
    with gdebug.load(model) if is_saved else _open(model, options) as session:
        for problem in _examine(session) if run and not is_saved else ():
            click.echo(f"gdebug: {problem}", err=True)
        output = output or f"{Path(model).stem}.html"
        session.to_html(output, source=source)
    click.echo(f"Wrote {output}.")


def _examine(session: "gdebug.Session") -> list[str]:
    """Compute all that a page can show. Returns why some of it could not be."""
    from gdebug.engine.analyses import ANALYSES
    from gdebug.session import engine_of

    engine, problems = engine_of(session), dict[str, None]()
    for name, analysis in ANALYSES.items():
        graphs = ("optimized", "exported") if analysis.is_per_graph else ("optimized",)
        for graph in graphs if analysis.record else ():
            try:
                list(engine.refine(name, engine.snapshot(), graph))
            except GdebugError as error:
                problems[str(error)] = None
    return list(problems)


@command.group(invoke_without_command=True)
@click.pass_context
def runtimes(context: click.Context) -> None:
    """List, add or remove builds of ONNX Runtime. Your own installation is never touched."""
    if context.invoked_subcommand is None:
        rows = [
            Row((build.name, build.package, build.version, str(build.folder or "this environment")))
            for build in installs.available()
        ]
        notes = [] if rows else [installs.NO_RUNTIME]
        click.echo(
            str(Table("Runtimes", ("name", "package", "version", "place"), rows, notes=notes))
        )


@runtimes.command()
@click.argument("name", metavar="NAME[==VERSION]")
def add(name: str) -> None:
    """Install cpu, cuda (with its CUDA libraries), webgpu or training, in its own folder."""
    click.echo(f"Installing {name} …", err=True)
    build = installs.add(name)
    click.echo(
        f'{build.package} {build.version} is in {build.folder}. Use it as runtime="{build.name}".'
    )


@runtimes.command()
@click.argument("name")
def remove(name: str) -> None:
    """Delete a runtime that was added."""
    click.echo(f"Removed {installs.remove(name).name}.")


@command.command()
def doctor() -> int:
    """Show what is installed, try it, and say how to add what is missing."""
    from gdebug.cli.doctor import examine

    table, is_healthy = examine()
    click.echo(str(table))
    return 0 if is_healthy else 1


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        code = command.main(arguments, "gdebug", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        code = COULD_NOT_RUN
    except _EXPECTED as error:
        click.echo(f"gdebug: {_message(error)}", err=True)
        code = COULD_NOT_RUN
    except click.Abort:
        code = 130
    sys.exit(code or 0)
