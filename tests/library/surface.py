"""The public surface as plain data. `python -m tests.library.surface` prints it, to pin a release."""

import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import re
import typing

from fakmodels import cli

MODULES = ("fakmodels", "fakmodels.ops", "fakmodels.layers", "fakmodels.spec")


def surface():
    """For each public name, its parameters as [name, kind, default], or None if it is not called."""
    found = {}
    for module_name in MODULES:
        module = importlib.import_module(module_name)
        for name in module.__all__:
            found |= _entries(f"{module_name}.{name}", getattr(module, name))
    reference = importlib.import_module("fakmodels.ops").reference
    for name, function in inspect.getmembers(reference, inspect.isfunction):
        if not name.startswith("_") and function.__module__ == reference.__name__:
            found |= _entries(f"fakmodels.ops.reference.{name}", function)
    for command in cli.COMMANDS:
        found |= _flags(command)
    return found


def _entries(name, value):
    if typing.get_origin(value) is typing.Literal:
        return {f"{name} = {choice}": None for choice in typing.get_args(value)}
    if inspect.isfunction(value):
        return {name: _parameters(value)}
    if not inspect.isclass(value):
        return {name: None}
    entries = {name: _parameters(value.__init__)}
    for member in dir(value):
        owner = next(base for base in value.__mro__ if member in vars(base))
        if owner.__module__.startswith("fakmodels") and not member.startswith("_"):
            attribute = getattr(value, member)
            entries[f"{name}.{member}"] = _parameters(attribute) if callable(attribute) else None
    return entries


def _parameters(function):
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        if not parameter.name.startswith("_"):
            default = (
                None if parameter.default is parameter.empty else re.sub(r" at 0x\w+", "", repr(parameter.default))
            )
            parameters.append([parameter.name, parameter.kind.name, default])
    return parameters


def _flags(command):
    """Each flag that --help lists, each choice that it offers, and each default."""
    text = io.StringIO()
    with contextlib.redirect_stdout(text), contextlib.suppress(SystemExit):
        cli.main([command, "--help"])
    entries = {f"{command} {flag}": None for flag in re.findall(r"--[a-z][a-z-]+[a-z]", text.getvalue())}
    options = importlib.import_module(f"fakmodels.cli.{command}").Options
    hints = typing.get_type_hints(options)
    for field in dataclasses.fields(options):
        entries |= {f"{command} {field.name} = {choice}": None for choice in _choices(hints[field.name])}
        if field.default is not dataclasses.MISSING:
            entries[f"{command} {field.name} defaults to {field.default!r}"] = None
    return entries


def _choices(hint):
    if typing.get_origin(hint) is typing.Literal:
        return typing.get_args(hint)
    return [choice for part in typing.get_args(hint) for choice in _choices(part)]


if __name__ == "__main__":
    lines = [f"{json.dumps(name)}: {json.dumps(parameters)}" for name, parameters in sorted(surface().items())]
    print("{\n" + ",\n".join(lines) + "\n}")
