"""Each package's public API and command line, as text. Run this file to rewrite the snapshots.

Signatures come from the source, since their reprs change with Python and with other libraries.
"""

import ast
import importlib
import inspect
import sys
import textwrap
import typing
from collections.abc import Mapping
from pathlib import Path

import typer.main

SNAPSHOTS = Path(__file__).parent / "snapshots"
PROGRAMS = ("memguard", "probes", "simdata", "psvit", "framecast")
PACKAGES = (*PROGRAMS, "psvit_kernels")
_DUNDERS = {"__init__", "__call__", "__len__", "__getitem__", "__iter__", "__enter__", "__exit__"}


def program(name):
    module = importlib.import_module(f"{name}.cli")
    return module if hasattr(module, "main") else importlib.import_module(f"{name}.cli.app")


def commands(name):
    return typer.main.get_command(program(name).app).commands


def surface(package):
    module = importlib.import_module(package)
    names = sorted(set(module.__all__) - {"__version__"})
    parts = ["\n".join(api_lines(name, getattr(module, name))) for name in names]
    if package in PROGRAMS:
        for name, command in sorted(commands(package).items()):
            parts.append("\n".join([f"$ {package} {name}", *command_lines(command)]))
    return "\n\n".join(parts) + "\n"


def api_lines(name, value):
    if inspect.isclass(value):
        return _class_lines(name, value)
    if inspect.isfunction(function := inspect.unwrap(value)):
        return _function_lines(_parsed(function), function.__globals__)
    return [f"{name} = {list(value) if isinstance(value, Mapping) else value!r}"]


def command_lines(command):
    """Arguments in their order, then options by name. Help may change freely."""
    arguments, options, declared = [], [], inspect.signature(command.callback).parameters
    for own in command.params:
        line = f"    {'/'.join(own.opts + own.secondary_opts)}: "
        line += _type_name(declared[own.name].annotation)
        line += "" if own.required else f" = {own.default}"
        (options if own.opts[0].startswith("-") else arguments).append(line)
    return arguments + sorted(options)


def _type_name(hint):
    origin, inner = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Annotated:
        return _type_name(inner[0])
    if origin is typing.Literal:
        return " | ".join(map(repr, inner))
    names = [_type_name(own) for own in inner if own is not type(None)]
    if origin in (list, tuple):
        return f"{origin.__name__}[{', '.join(names)}]"
    return " | ".join(names) or hint.__name__


def _parsed(definition):
    return ast.parse(textwrap.dedent(inspect.getsource(definition))).body[0]


def _class_lines(name, kind):
    """With what it inherits from our own classes. Other libraries' bases are only named."""
    ours = [base for base in kind.__mro__ if base.__module__.partition(".")[0] in PACKAGES]
    members = {}
    for base in reversed(ours):
        scope = vars(sys.modules[base.__module__])
        for node in _parsed(base).body:
            if isinstance(node, ast.FunctionDef):
                members[node.name] = _function_lines(node, scope)
            elif isinstance(node, ast.AnnAssign):
                members[node.target.id] = [_declared(node.target.id, node, node.value, scope)]
    lines = [f"class {name}({', '.join(map(ast.unparse, _parsed(kind).bases))})"]
    for member, own in members.items():
        if member in _DUNDERS or not member.startswith("_"):
            lines += [f"    {line}" for line in own]
    return lines


def _function_lines(node, scope):
    given, parameters = node.args, []
    positional = given.posonlyargs + given.args
    defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults
    for own, default in zip(positional, defaults, strict=True):
        parameters.append(_declared(own.arg, own, default, scope))
        parameters += ["/"] * (own in given.posonlyargs[-1:])
    if given.vararg or given.kwonlyargs:
        parameters.append(f"*{ast.unparse(given.vararg) if given.vararg else ''}")
    for own, default in zip(given.kwonlyargs, given.kw_defaults, strict=True):
        parameters.append(_declared(own.arg, own, default, scope))
    if given.kwarg:
        parameters.append(f"**{ast.unparse(given.kwarg)}")
        if isinstance(given.kwarg.annotation, ast.Subscript):  # Unpack[a TypedDict]
            keywords = scope.get(ast.unparse(given.kwarg.annotation.slice))
            parameters += [f"    {key}" for key in getattr(keywords, "__annotations__", ())]
    kinds = {"property", "cached_property", "classmethod", "staticmethod"}
    marks = kinds & {ast.unparse(own).rpartition(".")[2] for own in node.decorator_list}
    result = f" -> {ast.unparse(node.returns)}" if node.returns else ""
    parameters = [own for own in parameters if own not in ("self", "cls")]
    return [f"{min(marks, default='def')} {node.name}{result}", *(f"    {p}" for p in parameters)]


def _declared(name, node, default, scope):
    """A default that names a plain constant is given by its value."""
    text = name + (f": {ast.unparse(node.annotation)}" if node.annotation else "")
    if default is None:
        return text
    value = scope.get(ast.unparse(default))
    is_plain = isinstance(value, str | int | float | tuple)
    return f"{text} = {repr(value) if is_plain else ast.unparse(default)}"


if __name__ == "__main__":
    SNAPSHOTS.mkdir(exist_ok=True)
    for package in PACKAGES:
        (SNAPSHOTS / f"{package}.txt").write_text(surface(package), encoding="utf-8", newline="\n")
