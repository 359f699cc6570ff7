"""The `gdebug check` command."""

import json
from typing import Any

import click

import gdebug
from gdebug.cli.exits import AGREES, COULD_NOT_RUN, DIFFERS, EXPECTED, message_of
from gdebug.cli.opening import open_session, opening_options


@click.command()
@click.argument("model")
@opening_options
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
    except EXPECTED as error:
        if not as_json:
            raise
        click.echo(json.dumps({"ok": False, "error": message_of(error)}, indent=2))
        return COULD_NOT_RUN
    is_fine = found.symptom == "none"
    click.echo(json.dumps({"ok": is_fine, **found.to_dict()}, indent=2) if as_json else str(found))
    return AGREES if is_fine else COULD_NOT_RUN if found.unoptimized else DIFFERS


def _blame(model: str, options: dict[str, Any]) -> "gdebug.Blame":
    with open_session(model, options) as session:
        found = session.blame(atol=options["atol"], rtol=options["rtol"])
        if options["repro"] and found.passes:
            click.echo(found.save_repro(options["repro"]), err=True)
        return found
