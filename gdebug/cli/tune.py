"""The `gdebug tune` command."""

import json
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

import gdebug
from gdebug.backend.optimized import PRECISION
from gdebug.cli.check import ManyInputsCommand, input_files
from gdebug.cli.exits import AGREES, COULD_NOT_RUN, DIFFERS, EXPECTED, message_of
from gdebug.cli.opening import model_options, open_session, show_notices
from gdebug.errors import UsageError
from gdebug.files import output_path, replacing, write_whole


@click.command(cls=ManyInputsCommand)
@click.argument("model")
@click.option("--inputs", multiple=True, help="Input files, or folders or globs of them.")
@click.option("--metric", type=click.Choice(["relative", "cosine", "top1"]), help="The error.")
@click.option("--limit", type=float, help="The largest error on any sample. Else 0.05 relative.")
@click.option("-o", "--output", help="The model to write. The default is MODEL.int8.onnx, here.")
@click.option("--code", help="A script to write, which makes the same model without gdebug.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
@model_options
def tune(model: str, as_json: bool, **options: Any) -> int:
    """Write the fastest model of a --precision (int8 unless given) that stays within --limit.

    Exits with 0 if it wrote one, 1 if no plan meets the limit, and 2 if it could not run.
    Ctrl-C ends the search with the best plan so far.
    """
    try:
        found, written = _tuned(model, options)
    except EXPECTED as error:
        if not as_json:
            raise
        click.echo(json.dumps({"ok": False, "error": message_of(error)}, indent=2))
        return COULD_NOT_RUN
    if as_json:
        click.echo(json.dumps(found.to_dict() | {"written": written}, indent=2))
    else:
        click.echo("\n".join([str(found), *(f"Wrote {path}." for path in written)]))
    return AGREES if found.ok else 130 if found.cancelled else DIFFERS


def _tuned(model: str, options: dict[str, Any]) -> tuple["gdebug.Tuning", list[str]]:
    from gdebug.backend.capabilities import require
    from gdebug.session import engine_of

    files, precision = input_files(options["inputs"]), options["precision"] or "int8"
    with (
        open_session(
            model, options | {"inputs": next(iter(files), None)}, is_quiet=True
        ) as session,
        warnings.catch_warnings(action="ignore"),  # the result has them
    ):
        session.configure(precision=precision)
        output = options["output"] or f"{Path(model).stem}.{session.settings['precision']}.onnx"
        paths, sources = (
            [output, *filter(None, [options["code"]])],
            engine_of(session).request.sources,
        )
        if len({output_path(path).resolve() for path in paths}) < len(paths):
            raise UsageError("--output and --code name the same file.")
        for path in paths:
            with replacing(path, sources):
                pass  # a path that is refused is better refused before a search of minutes
        found = session.tune(files or None, metric=options["metric"], limit=options["limit"])
        if not found.ok:
            return found, []
        show_notices(session)  # of the settings that it chose
        session.save_model(output, graph=PRECISION)
        now = engine_of(session).snapshot()
        found = replace(found, code=require(now.can.tune).code(now.config, output))
        if options["code"]:
            write_whole(options["code"], found.code.encode(), sources)
        return found, paths
