"""The commands. Each module has an `Options` dataclass, a `run`, and perhaps a `check` that needs no torch."""

import gc
import importlib
import os
import sys
from collections.abc import Sequence

from .options import ModelOptions, installed_version, parse_options, suggestion
from .terminal import note, note_error, show_notices

COMMANDS = {
    "generate": "answer a prompt, or chat",
    "serve": "answer requests in OpenAI's and Anthropic's HTTP APIs",
    "train": "fine-tune a model",
    "eval": "score a model or an adapter on a data file",
    "export": "write a model folder or a GGUF file: merged with an adapter, or quantised",
    "verify": "check a model against the references on this device",
    "models": "list the named models and the memory each needs",
}
# What bad input or a missing resource raises. Anything else is a fault of ours, and keeps its traceback.
_USER_ERRORS = (ValueError, OSError, MemoryError, IndexError, FloatingPointError, ModuleNotFoundError)


def main(arguments: Sequence[str] | None = None) -> int:
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command == "--version" or rest[:1] == ["--version"]:
        print(f"fakmodels {installed_version('fakmodels')}")
        return 0
    if command in ("-h", "--help"):
        print(_usage())
        return 0
    if command not in COMMANDS:
        note_error(f"unknown command {command!r}{suggestion(command, [*COMMANDS, '--help', '--version'])}")
        note(_usage())
        return 2

    module = importlib.import_module(f".{command}", __name__)
    show_notices()
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        options = module.parse(rest) if hasattr(module, "parse") else parse_options(module.Options, command, rest)
        if hasattr(module, "check"):
            module.check(options)
        _import_torch()
        if isinstance(options, ModelOptions):
            options.set_up_process()
        return module.run(options) or 0
    except KeyboardInterrupt:
        note("\nInterrupted.")
        return 130
    except BrokenPipeError:  # as with `| head`; Python would report it again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if not isinstance(error, _USER_ERRORS) and type(error).__name__ != "OutOfMemoryError":  # torch's
            raise
        note_error(error)
        return 1


def _usage() -> str:
    lines = [f"  {name:10}{purpose}" for name, purpose in COMMANDS.items()]
    return "\n".join(["usage: fakmodels [--version] COMMAND [--help]", *lines])


def _import_torch() -> None:
    """The collector would search its objects for garbage, many times now and again at exit, for most of a second."""
    if "torch" not in sys.modules:
        gc.disable()
        importlib.import_module("torch")
        gc.freeze()
        gc.enable()
