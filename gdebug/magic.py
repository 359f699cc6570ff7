"""The `%gdebug` magic."""

import argparse
import ast
import os
from collections.abc import Mapping
from importlib import import_module
from typing import Any, NoReturn

from IPython.core.error import UsageError as MagicError

from gdebug.api import debug
from gdebug.backend.request import for_a_page
from gdebug.engine.settings import declarations
from gdebug.errors import GdebugError, UsageError, suggestion
from gdebug.flags import flag_of, parse_dims, parse_limits, unquoted
from gdebug.session import Session
from gdebug.ui.status import status_line

_LONGEST_PATH = 4096
_REPEATED = ("dims", "limits", "custom_ops")
_SUFFIXES = (".onnx", ".npz", ".npy", ".pb", ".onnxtxt", ".textproto", ".so", ".dll", ".dylib")


_EXAMPLES = """examples:
  %gdebug model x                      a torch module and its input
  %gdebug model input_ids=ids          inputs by name
  %gdebug model.onnx --dims batch=8    an ONNX file, on made-up inputs
  %gdebug model x --train --loss f     a training step, and what to recompute
  s = %gdebug model x                  keep the session; `s` alone on a line shows it

then: s.diff(), s.compare(), s.blame(), s.run(), s.memory(), s.profile(), s.recompute,
      s.to_html("a.html"), s.save("a.gdebug"). help(s) has the rest.
"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. `%gdebug?` lists the arguments.")


def _parser() -> _Parser:
    parser = _Parser(
        prog="%gdebug",
        add_help=False,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        description="Show a model's exported and optimized graph side by side.",
        epilog=_EXAMPLES,
    )
    parser.add_argument("model", help="a name or expression from the notebook, or an ONNX file")
    parser.add_argument("inputs", nargs="*", help="names, expressions, name=expression, or files")
    parser.add_argument(
        "--device", default="cpu", help="cpu, cuda:N, or a provider such as openvino"
    )
    parser.add_argument("--dims", action="append", default=[], help="sizes, as batch=8,seq=128")
    parser.add_argument("--runtime", help="a name from `gdebug runtimes`, or a folder")
    parser.add_argument("--against", help="a second ONNX model to put on the right")
    parser.add_argument(
        "--custom-ops", action="append", default=[], help="an ONNX Runtime custom-op library"
    )
    parser.add_argument("--limits", action="append", default=[], help="as nodes=900000,depth=40")
    parser.add_argument("--target", help="onnx (the default), or torch for PyTorch's own graph")
    parser.add_argument("--loss", help="with --train: a function from the outputs to a scalar")
    parser.add_argument(
        "--train", action="store_true", help="show a training step, and plan recompute"
    )
    for name, declared in declarations().items():
        option = next(iter(declared.values()))
        kinds: dict[str, Any] = {
            "pairs": {"action": "append"},
            "flag": {"nargs": "?", "const": "True"},
        }
        how = kinds.get(option.kind, {})
        parser.add_argument(flag_of(name), default=argparse.SUPPRESS, help=option.help, **how)
    return parser


def split_words(line: str) -> list[str]:
    """Split at spaces that are outside quotes and brackets: `f(1, 2) "a b.onnx"` is two words."""
    words, word, quote, depth = [], "", "", 0
    for character in line:
        if character.isspace() and not quote and depth <= 0:
            words.append(word)
            word = ""
            continue
        if character == "#" and not word:
            break
        word += character
        if quote:
            quote = "" if character == quote else quote
        elif character in "'\"":
            quote = character
        else:
            depth += (character in "([{") - (character in ")]}")
    if quote or depth > 0:
        raise UsageError(f"A quote or bracket is not closed in: {word}")
    return [word for word in (*words, word) if word]


def _resolve(word: str, namespace: Mapping[str, Any]) -> Any:
    """A file if there is one, else the value of an expression."""
    word = word.rstrip(",")
    text = unquoted(word)
    if word in namespace:
        return namespace[word]
    if text != word or text.lower().endswith(_SUFFIXES) or _is_file(text):
        return text
    try:
        return eval(compile(ast.parse(word, mode="eval"), "<%gdebug>", "eval"), dict(namespace))
    except NameError as error:
        if os.path.isdir(os.path.expanduser(text)):
            return text
        names = [name for name in namespace if not name.startswith("_")]
        raise UsageError(
            f'"{error.name}" is not a name in this notebook, and there is no file {word}.'
            + suggestion(error.name, names)
        ) from None
    except (Exception, SystemExit) as error:
        if os.path.isdir(os.path.expanduser(text)):
            return text
        raise UsageError(f"Cannot evaluate {word}: {type(error).__name__}: {error}") from None


def _is_file(text: str) -> bool:
    return os.path.isfile(os.path.expanduser(text))


def _with_paths_quoted(line: str) -> str:
    """A file may be named without quotes, though its path has spaces, brackets or apostrophes."""
    line = line.strip()
    ends = [at for at, character in enumerate(line[:_LONGEST_PATH] + " ") if character.isspace()]
    for path in (line[:end] for end in reversed(ends)):
        if '"' not in path and _is_file(path) and not path.isidentifier():
            return f'"{path}"{line[len(path) :]}'
    return line


def _setting(given: str | list[str], namespace: Mapping[str, Any]) -> Any:
    """A flag that takes pairs can be repeated, or name a dict of the notebook."""
    if isinstance(given, str):
        return unquoted(given)
    if len(given) == 1 and (given[0].isidentifier() or given[0].startswith(("{", "dict("))):
        return _resolve(given[0], namespace)
    return [unquoted(word) for word in given]


def debug_arguments(line: str, namespace: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments for `debug` that a magic line stands for."""
    options = vars(_parser().parse_intermixed_args(split_words(_with_paths_quoted(line))))
    # argparse makes an empty list of a value that is "--".
    singles = (value for name, value in options.items() if name not in (*_REPEATED, "inputs"))
    if [] in singles or any([] in given for given in options.values() if isinstance(given, list)):
        raise UsageError('"--" is not a value. `%gdebug?` lists the arguments.')
    positional, named = [], {}
    for word in options["inputs"]:
        name, equals, rest = word.partition("=")
        if equals and name.isidentifier():
            named[name] = _resolve(rest, namespace)
        else:
            positional.append(_resolve(word.removeprefix("**"), namespace))
    if positional and named:
        raise UsageError("Give the inputs either all by position or all by name.")
    inputs = positional[0] if len(positional) == 1 else tuple(positional) or named or None
    evaluated = {
        k: options[k] and _resolve(options[k], namespace) for k in ("model", "against", "loss")
    }
    if "calibration" in options:
        evaluated["calibration"] = _resolve(options["calibration"], namespace)
    runtime = options["runtime"] and unquoted(options["runtime"])
    return (
        options
        | {name: _setting(options[name], namespace) for name in declarations() if name in options}
        | evaluated
        | {"inputs": inputs, "runtime": runtime, "dims": parse_dims(options["dims"])}
        | {"limits": parse_limits(options["limits"])}
        | {"custom_ops": [_resolve(word, namespace) for word in options["custom_ops"]]}
    )


def _debug_for_a_page(arguments: Mapping[str, Any]) -> Session:
    token = for_a_page.set(True)
    try:
        return debug(**arguments)
    finally:
        for_a_page.reset(token)


def register(shell: Any) -> None:
    def gdebug(line: str) -> Session:
        try:
            arguments = debug_arguments(line, shell.user_ns)
            with status_line(after=0) as show:
                if callable(arguments["model"]):
                    show("Exporting the model")
                return _debug_for_a_page(arguments)
        except GdebugError as error:
            raise MagicError(str(error)) from None  # IPython shows this without a traceback

    gdebug.__doc__ = _parser().format_help()
    shell.register_magic_function(gdebug, "line")
    # Pay for the slow imports now, so that the first picture does not.
    for module in ("backends.onnx.backend", "backends.onnx.stages.script_run", "ui.widget"):
        import_module(f"gdebug.{module}")


def unregister(shell: Any) -> None:
    shell.magics_manager.magics["line"].pop("gdebug", None)
