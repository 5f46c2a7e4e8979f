"""Describe the public interface as plain data. To pin a release, run this with that release importable:

python tests/interface.py > tests/data/interface-VERSION.json
"""

import argparse
import importlib
import inspect
import json

MODULES = ("cinnbisect", "cinnbisect.cinn_diff", "cinnbisect.layers", "cinnbisect.ops")
_CALLED_BY_SYNTAX = ("__init__", "__call__", "__enter__", "__exit__")
_NOT_FOR_USERS = ("cinnbisect.Report.__init__", "create_model().__init__")


def commands(parser):
    """Return each command's arguments. Positional ones are known by their place, as their names are inner."""
    found, arguments = {}, {}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for inner in action.choices.values():
                found |= commands(inner)
            continue
        for name in action.option_strings or [f"#{sum(name[0] == '#' for name in arguments)}"]:
            arguments[name] = {
                "action": type(action).__name__,
                "nargs": action.nargs,
                "required": action.required,
                "choices": list(action.choices or ()),
            }
    return {parser.prog: arguments, **found}


def parameters(function):
    """Return them as they are written, without types: ``*`` stands before those that go by name only."""
    signature = inspect.signature(function)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    return [f"{'*' if p.kind == p.KEYWORD_ONLY else ''}{p}" for p in bare]


def members(name, thing):
    if not inspect.isclass(thing):
        return {name: parameters(thing) if callable(thing) else []}
    found = {name: []}
    for member, value in inspect.getmembers(thing):
        ours = str(getattr(getattr(value, "fget", value), "__module__", "")).startswith("cinnbisect")
        if ours and (member in _CALLED_BY_SYNTAX or not member.startswith("_")):
            found[f"{name}.{member}"] = parameters(value) if inspect.isfunction(value) else []
    return found


def python_names():
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            found |= members(f"{module.__name__}.{name}", getattr(module, name))
    proxy = importlib.import_module("cinnbisect.layers.proxy").ProxyModel  # what `create_model` returns
    found |= members("create_model()", proxy)
    return {name: value for name, value in found.items() if name not in _NOT_FOR_USERS}


def describe():
    from cinnbisect.cli.main import build_parser

    return {"commands": commands(build_parser()), "python": python_names()}


if __name__ == "__main__":
    print(json.dumps(describe(), indent=1))
