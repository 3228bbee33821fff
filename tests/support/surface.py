"""The public surface as lines of text.

`tests/promises` keeps those lines of a release that its user docs show, and every later release
has to offer them all.
"""

import dataclasses
import importlib
import inspect
import re

import typer

from gradsight.app import create_app
from gradsight.app.cli import cli
from gradsight.app.settings import Settings
from gradsight.explain import BENCHMARKS, METHODS, Benchmark, Explainer

PACKAGES = ("gradsight.app", "gradsight.explain", "gradsight.models")
SHOWN_IN_DOCS = {"gradsight.explain.settings": ["setting"], "gradsight.app.samples": ["SAMPLES"]}
_CALLED_IMPLICITLY = ("__call__", "__getitem__", "__iter__", "__len__", "_repr_html_", "_repr_png_")


def surface():
    lines = (*_python(), *_registered(), *_commands(), *_variables(), *_http())
    return sorted({line.strip() for line in lines})


def _python():
    exported = {name: importlib.import_module(name).__all__ for name in PACKAGES}
    for module, names in (exported | SHOWN_IN_DOCS).items():
        for name in names:
            value, path = getattr(importlib.import_module(module), name), f"{module}.{name}"
            yield f"name {path}"
            if inspect.isclass(value) or inspect.isroutine(value):
                yield from _parameters(path, value)
            if inspect.isclass(value):
                yield from _members(path, value)


def _members(path, cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith("gradsight")]
    yield from (f"base {path} {base.__name__}" for base in cls.__mro__[1:] if base not in own)
    fields = [f.name for f in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    # What a method or benchmark has from its base class is listed once, under that class.
    listed = [base for base in (Explainer, Benchmark) if base in cls.__mro__[1:]]
    yield from (f"base {path} {base.__name__}" for base in listed)
    names = {*fields, *(name for base in own for name in vars(base))}
    names |= {name for name in _CALLED_IMPLICITLY if name in dir(cls)}
    for name in names.difference(*map(dir, listed)):
        if not name.startswith("_") or name in _CALLED_IMPLICITLY:
            yield f"name {path}.{name}"
            if inspect.isfunction(member := getattr(cls, name, None)):
                yield from _parameters(f"{path}.{name}", member)
    yield from (f"required {path}: {name}()" for name in getattr(cls, "__abstractmethods__", ()))


def _parameters(path, function):
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # An exception class has no signature.
        return
    for position, each in enumerate(each for each in parameters if each.name != "self"):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"parameter {path}: {each.kind.description}"
            continue
        place = "by keyword" if each.kind is each.KEYWORD_ONLY else f"at {position}"
        if each.default is each.empty:
            yield f"required {path}: {each.name} {place}"
        else:
            default = re.sub(" at 0x.*", "", repr(each.default))
            yield f"parameter {path}: {each.name} {place} = {default}"


def _registered():
    for kind, registry in (("method", METHODS), ("benchmark", BENCHMARKS)):
        for name in registry:
            yield f"{kind} {name}"
            for key, schema in registry[name].schema()["properties"].items():
                yield f"{kind} {name}: {key} = {schema['default']!r}"


def _commands():
    for name, command in typer.main.get_command(cli).commands.items():
        for each in command.params:
            for flag in each.opts:
                yield f"flag {name}: {flag} = {each.default}"
                if each.required:
                    yield f"required {name}: {flag}"


def _variables():
    for name, field in Settings.model_fields.items():
        default = "the user's folder" if field.default_factory else repr(field.default)
        yield f"variable GRADSIGHT_{name.upper()} = {default}"


def _http():
    document = create_app().openapi()
    schemas = document["components"]["schemas"]

    def fields(schema, path):
        schema = schemas[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema
        yield path
        if "default" in schema:
            yield f"{path} = {schema['default']!r}"
        yield from (f"{path} may be {value!r}" for value in schema.get("enum", ()))
        for name, each in schema.get("properties", {}).items():
            yield from fields(each, f"{path}.{name}")
        inner = [schema.get("items"), schema.get("additionalProperties"), *schema.get("anyOf", ())]
        for each in inner:
            if isinstance(each, dict):
                yield from fields(each, path)

    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            route = f"{method.upper()} {path}"
            for each in operation.get("parameters", ()):
                yield from fields(each["schema"], f"route {route} {each['in']} {each['name']}")
                if each.get("required"):
                    yield f"required {route}: {each['name']}"
            bodies = {"takes": operation.get("requestBody", {}), **operation["responses"]}
            for status, body in bodies.items():
                yield f"route {route} {status}"
                for kind, content in body.get("content", {}).items():
                    yield from fields(content.get("schema", {}), f"route {route} {status} {kind} ")
