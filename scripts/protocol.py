"""Generate the page's TypeScript types from the kernel's: `make protocol`."""

import json
import re
import subprocess
from pathlib import Path
from typing import Any

import msgspec

from gdebug.ui.commands import COMMANDS
from gdebug.ui.protocol.messages import DOCUMENT_TYPES, Documents, PageData, PaneChoices, Reply

WIDGETS = Path(__file__).parents[1] / "widgets"
TARGET = WIDGETS / "src" / "protocol.ts"
_BANNER = "// Generated from gdebug/ui/protocol/ and gdebug/ui/commands/ by `make protocol`."


def _record(fields: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": fields, "required": list(fields)}


def _schema() -> dict[str, Any]:
    commands = sorted(COMMANDS.items())
    types = [kind for _, command in commands for kind in (command.arguments, command.result)]
    schemas, definitions = msgspec.json.schema_components(
        [*types, Documents, Reply, PageData, PaneChoices]
    )
    requests = {
        name: _record({"arguments": schemas[2 * at], "result": schemas[2 * at + 1]})
        for at, (name, _) in enumerate(commands)
    }
    return {"title": "Requests", **_record(requests), "$defs": definitions}


def typescript() -> str:
    options = ["--unreachableDefinitions", "--no-additionalProperties", "--bannerComment="]
    generated = subprocess.run(
        [WIDGETS / "node_modules" / ".bin" / "json2ts", *options],
        input=json.dumps(_schema()),
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    ).stdout
    # One declaration a block, by name and with no comments, so that two changes merge.
    bare = re.sub(r"^ */\*\*.*?\*/\n", "", generated, flags=re.M | re.S)
    blocks = sorted(block.strip() for block in re.split(r"^(?=export )", bare, flags=re.M))
    names = "".join(f'  "{name}",\n' for name in DOCUMENT_TYPES)
    listed = f"export const DOCUMENT_NAMES = [\n{names}] as const;"
    return "\n\n".join([_BANNER, listed, *filter(None, blocks)]) + "\n"


if __name__ == "__main__":
    TARGET.write_text(typescript())
