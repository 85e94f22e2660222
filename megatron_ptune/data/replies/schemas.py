"""What the tools' JSON schemas say of their arguments."""

from collections.abc import Iterator, Mapping
from typing import Any

from megatron_ptune.data.replies.forms import Schema

_MAX_DEPTH = 4  # references may go in circles, and alternatives multiply
_MAX_ALTERNATIVES = 64


def functions_of(tools: Any) -> dict[str, Schema]:
    """Returns the schema of each function's arguments, from tools in OpenAI's form or bare."""
    functions = {}
    for tool in tools if isinstance(tools, list) else ():
        function = _as_schema(_as_schema(tool).get("function", tool))
        if isinstance(name := function.get("name"), str):
            functions[name] = _as_schema(function.get("parameters"))
    return functions


def properties_of(root: Schema) -> dict[str, Schema]:
    """Returns the schema of each argument, with the required ones that have none last."""
    schema = resolved(root, root)
    listed = {key: _as_schema(x) for key, x in _as_schema(schema.get("properties")).items()}
    return listed | {key: {} for key in required_of(root) if key not in listed}


def required_of(root: Schema) -> list[str]:
    """Returns the names of the arguments that every call has."""
    return [key for key in _as_list(resolved(root, root).get("required")) if isinstance(key, str)]


def alternatives(schema: Schema, root: Schema) -> list[Schema]:
    """Returns schemas of at most one type each, of which a value must fit any."""
    found = []
    for alternative in _alternatives(schema, root, _MAX_DEPTH):
        found.append(alternative)
        if len(found) > _MAX_ALTERNATIVES:
            return [schema]
    return found


def resolved(schema: Schema, root: Schema) -> Schema:
    """Returns a schema with what it refers to in the place of its `$ref`."""
    reference = schema.get("$ref")
    if not (isinstance(reference, str) and reference.startswith("#")):
        return schema
    target = root
    for key in reference.split("/")[1:]:
        target = _as_schema(target.get(key))
    return {**target, **{key: value for key, value in schema.items() if key != "$ref"}}


def _alternatives(schema: Schema, root: Schema, depth: int) -> Iterator[Schema]:
    schema = resolved(schema, root)
    choices = _as_list(schema.get("anyOf") or schema.get("oneOf"))
    if len(_as_list(schema.get("allOf"))) == 1:
        choices = schema["allOf"]
    if choices and depth:
        common = {key: x for key, x in schema.items() if key not in ("anyOf", "oneOf", "allOf")}
        for choice in choices:
            yield from _alternatives(common | dict(_as_schema(choice)), root, depth - 1)
    elif types := _as_list(schema.get("type")):
        yield from ({**schema, "type": kind} for kind in types)
    else:
        yield schema


def _as_schema(value: Any) -> Schema:
    return value if isinstance(value, Mapping) else {}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
