"""The `gdebug check` command."""

import glob
import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

import gdebug
from gdebug.backend.optimized import PROVIDER
from gdebug.cli.exits import AGREES, COULD_NOT_RUN, DIFFERS, EXPECTED, message_of
from gdebug.cli.opening import model_options, open_session
from gdebug.errors import Cancelled, GdebugError, InputError
from gdebug.flags import parse_sweep

_BOUNDS = ("atol", "rtol", "metric", "limit")
_NO_REPRO = "gdebug: With --against, nothing is reproduced. Check the second model by itself."


class ManyInputsCommand(click.Command):
    """A shell turns `--inputs data/*.npz` into many words, and each is an input."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if sum(word.partition("=")[0] == "--against" for word in args) > 1:
            raise click.UsageError("--against takes one model. Run the command once for each.")
        words: list[str] = []
        for word in args:
            is_next = words[-2:-1] == ["--inputs"] and _is_like(word, words[-1])
            words += ["--inputs", word] if is_next else [word]
        return super().parse_args(ctx, words)


def _is_like(word: str, last: str) -> bool:
    """Whether it names inputs too, and not the model."""
    suffixes = (".npz", ".npy", ".pb") if last.lower().endswith(".pb") else (".npz", ".npy")
    is_pattern = glob.has_magic(word) and not os.path.isfile(word)
    is_input = word.lower().endswith(suffixes) or os.path.isdir(word) or is_pattern
    return is_input and not word.startswith("-")


@click.command(cls=ManyInputsCommand)
@click.argument("model")
@click.option("--inputs", multiple=True, help="Input files, or folders or globs of them.")
@model_options
@click.option("--metric", type=click.Choice(["relative", "cosine", "top1"]), help="The error.")
@click.option("--limit", type=float, help="The largest error allowed in any row.")
@click.option("--sweep", multiple=True, help="Sizes to try, as seq=1,7,512.")
@click.option("--steps", default=1, show_default=True, help="Calls in a row, with a cache carried.")
@click.option("--atol", type=float, help="Absolute tolerance, in place of the defaults.")
@click.option("--rtol", type=float, help="Relative tolerance, in place of the defaults.")
@click.option("--strict", is_flag=True, help="Fail if any check was skipped.")
@click.option("--repro", help="A folder for a small reproduction, if a pass or provider is wrong.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
def check(model: str, as_json: bool, strict: bool, **options: Any) -> int:
    """Check that optimizing a model keeps its outputs, and name the pass if it does not.

    Exits with 0 if they agree, 1 if they differ, and 2 if a check could not run.
    """
    try:
        report, found = _checked(model, options)
    except EXPECTED as error:
        if not as_json:
            raise
        click.echo(json.dumps({"ok": False, "error": message_of(error)}, indent=2))
        return COULD_NOT_RUN
    code = _exit_code(report, found, strict)
    is_blamed = found.symptom != "none"
    if as_json:
        data = found.to_dict() | report.to_dict() | {"ok": code == AGREES}
        data.pop("error", None)  # that key holds the message of a check that could not run
        data |= {"headline": found.headline if is_blamed else report.headline}
        if code == DIFFERS and not is_blamed:  # as when the error builds up over several steps
            data |= {"symptom": "values", "finding": report.worst.cause, "basis": report.compared}
        click.echo(json.dumps(data | {"summary": report.headline}, indent=2))
        return code
    if len(report.rows) > 1 or not (is_blamed or report.ok):
        click.echo(str(report) + (f"\n\nOn {report.worst.name}:\n{found}" if is_blamed else ""))
    else:
        click.echo(str(found))
    if report.ok and not is_blamed and code != AGREES:
        why = "With --strict, a skipped check fails the run" if strict else "No number was compared"
        click.echo(f"gdebug: {why}.", err=True)
    return code


def _exit_code(report: "gdebug.CheckReport", found: "gdebug.Blame", is_strict: bool) -> int:
    if found.symptom != "none":
        return COULD_NOT_RUN if found.unoptimized else DIFFERS
    if not report.ok:
        return DIFFERS if report.worst.checked else COULD_NOT_RUN
    if all(row.verdict == "no number" for row in report.rows):
        return COULD_NOT_RUN
    return COULD_NOT_RUN if is_strict and (report.skipped or found.skipped) else AGREES


def input_files(places: list[str], notes: list[str] | None = None) -> list[Path]:
    """What is left out is printed, and added to `notes`."""
    from gdebug.backends.sample_sources import find_files

    files = []
    for place in places:
        found, others = find_files(place)
        files += found
        if others:
            note = f"Left out, as no input file: {', '.join(others[:5])}"
            click.echo(f"gdebug: {note}", err=True)
            if notes is not None:
                notes.append(note)
    return files


def _checked(model: str, options: dict[str, Any]) -> tuple["gdebug.CheckReport", "gdebug.Blame"]:
    """The report, and the blame on its worst row."""
    notes, bounds = list[str](), {name: options[name] for name in _BOUNDS}
    files = input_files(options["inputs"], notes)
    sweep, steps = parse_sweep(options["sweep"]), options["steps"]
    with _opened(model, files, options) as session:
        report = session.check(files if files[1:] else None, dims=sweep, steps=steps, **bounds)
        report = replace(report, notes=(*report.notes, *notes))
        try:
            if files[1:] or sweep or steps > 1:
                session.configure(inputs=report.worst.inputs)
        except Cancelled:
            raise
        except GdebugError:  # it is no input at all, as its row says
            return report, gdebug.Blame("none", report.headline)
        blame = session.blame(**bounds)
        if options["repro"] and (blame.passes or blame.stage == PROVIDER):
            is_cut = blame.to_dict()["reproducible"]
            click.echo(blame.save_repro(options["repro"]) if is_cut else _NO_REPRO, err=True)
        return report, blame


def _opened(model: str, files: list[Path], options: dict[str, Any]) -> "gdebug.Session":
    if not files[1:]:
        return open_session(model, options | {"inputs": files[0] if files else None})
    if options["dims"]:
        raise InputError("--dims is for made-up inputs. --sweep repeats or cuts those of files.")
    try:
        return open_session(model, options | {"inputs": files[0]})
    except InputError:  # one bad sample is a failed row
        return open_session(model, options | {"inputs": None})
