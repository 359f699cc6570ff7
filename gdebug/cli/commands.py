"""The `gdebug` command."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

import gdebug
from gdebug.backends.onnx.ort import installs
from gdebug.cli import lab
from gdebug.cli.check import check
from gdebug.cli.encoding import spell_out_what_cannot_be_encoded
from gdebug.cli.exits import COULD_NOT_RUN, EXPECTED, message_of
from gdebug.cli.opening import debug_keywords, given_options, open_session, opening_options
from gdebug.cli.tune import tune
from gdebug.errors import GdebugError, UsageError, suggestion
from gdebug.flags import flag_of
from gdebug.tables import Row, Table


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
@opening_options
def open_(arguments: tuple[str, ...], **options: Any) -> None:
    """Start JupyterLab on a model, or on the tutorial. This is the default."""
    own = [flag_of(name) for name in options]
    words, for_jupyter = lab.split_arguments(arguments, own)
    near = suggestion(words[0], command.commands) if words else ""
    if words and words[0].replace("-", "_").isidentifier() and not os.path.lexists(words[0]):
        raise UsageError(
            f'"{words[0]}" is neither a command nor a file.{near or " `gdebug help` lists them."}'
        )
    if len(words) > 1:
        raise UsageError(
            f"Give one model, not {' and '.join(words)}. --inputs and --against take other files."
        )
    is_model = words and not words[0].lower().endswith(".gdebug")
    if not is_model and (given := given_options(options)):
        raise UsageError(f"{flag_of(given[0])} needs an ONNX model to open.")
    if not words:
        lab.launch(lab.copy_tutorials(), for_jupyter)
        return
    switches = {how: options[how] for how in ("enable", "disable")}
    lab.launch(lab.notebook_for(Path(words[0]), debug_keywords(options), switches), for_jupyter)


@command.command("help")
@click.argument("names", nargs=-1, metavar="[COMMAND]")
def help_(names: tuple[str, ...]) -> None:
    """Show this list, or the options of one command."""
    if names and names[0] not in command.commands:
        near = suggestion(names[0], command.commands)
        raise UsageError(f'There is no command "{names[0]}".{near}')
    command.main([*names, "--help"], "gdebug", standalone_mode=False)


command.add_command(check)
command.add_command(tune)


@command.command()
@click.argument("model")
@click.option("-o", "--output", help="The page to write. The default is MODEL's name with .html.")
@opening_options
@click.option("--source/--no-source", default=True, help="Include source lines, or leave them out.")
@click.option("--run/--no-run", default=True, help="Compare, blame and profile, or only draw.")
def report(model: str, output: str | None, source: bool, run: bool, **options: Any) -> None:
    """Write the debugger for a model, or for a saved session, as one page that works offline."""
    is_saved = model.lower().endswith(".gdebug")
    if is_saved and (given := given_options(options)):
        raise UsageError(
            f"A saved session has its own settings, so {flag_of(given[0])} cannot "
            "apply. Give the model instead."
        )
    with gdebug.load(model) if is_saved else open_session(model, options) as session:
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
        for graph in graphs if analysis.record and analysis.depends_on_inputs else ():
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
    """Install cpu, cuda (with its libraries), webgpu, openvino or training, in its own folder."""
    click.echo(f"Installing {name} …", err=True)
    build = installs.add(name)
    use = f'runtime="{build.name}"' + f', device="{build.kind}"' * (
        build.kind in installs.PROVIDERS
    )
    click.echo(f"{build.package} {build.version} is in {build.folder}. Use it as {use}.")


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
    spell_out_what_cannot_be_encoded()
    try:
        code = command.main(arguments, "gdebug", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        code = COULD_NOT_RUN
    except EXPECTED as error:
        click.echo(f"gdebug: {message_of(error)}", err=True)
        code = COULD_NOT_RUN
    except click.Abort:
        code = 130
    sys.exit(code or 0)
