"""The commands. Each module has an `Options` dataclass and a `run`, and imports torch only once it runs."""

import importlib
import logging
import os
import sys
from collections.abc import Sequence

from .options import parse_options

COMMANDS = {
    "generate": "answer a prompt, or chat",
    "train": "fine-tune a model",
    "export": "write a complete model folder: merged with an adapter, or quantised",
    "verify": "check a model against the references on this device",
    "models": "list the named models and the memory each needs",
}
# What bad input or a missing resource raises. Anything else is a fault of ours, and keeps its traceback.
_USER_ERRORS = (ValueError, OSError, MemoryError, IndexError, FloatingPointError, ModuleNotFoundError)


def main(arguments: Sequence[str] | None = None) -> int:
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command not in COMMANDS:
        wants_help = command in ("-h", "--help")
        lines = [] if wants_help else [f"error: unknown command {command!r}"]
        lines += ["usage: fakmodels COMMAND [--help]", *(f"  {name:10}{what}" for name, what in COMMANDS.items())]
        print("\n".join(lines), file=sys.stdout if wants_help else sys.stderr)
        return 0 if wants_help else 2
    module = importlib.import_module(f".{command}", __name__)
    parse = getattr(module, "parse", None) or (lambda rest: parse_options(module.Options, command, rest))
    logger = logging.getLogger("fakmodels")
    logger.handlers, logger.level = [logging.StreamHandler()], logging.INFO
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        return module.run(parse(rest)) or 0
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as with `| head`; Python would report it again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if not isinstance(error, _USER_ERRORS) and type(error).__name__ != "OutOfMemoryError":  # torch's
            raise
        print(f"error: {error}", file=sys.stderr)
        return 1
