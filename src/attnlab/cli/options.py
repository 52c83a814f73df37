"""A command's options from a TOML file."""

import codecs
import dataclasses
import tomllib
import types
import typing
from pathlib import Path
from typing import Any

from attnlab import _checks


def read(path: Path, command: type) -> dict[str, Any]:
    """The file's keys, checked against the command's fields. A plugin's path is taken from the file's folder."""
    try:
        content = path.expanduser().read_bytes()
        wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        table = tomllib.loads(
            content.decode("utf-16" if wide else "utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
        )
    except FileNotFoundError:
        raise ValueError(f"there is no file {path}; to name a task, write --task {path}") from None
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read {path}: {error}") from None
    hints = typing.get_type_hints(command)
    names = [field.name for field in dataclasses.fields(command) if field.name != "file"]
    options: dict[str, Any] = {}
    try:
        for key, value in table.items():
            _checks.known("key", name := key.replace("-", "_"), names)
            if name in options:
                raise ValueError(f"{name} is given twice")
            options[name] = _convert(name, value, hints[name])
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return options | {"plugin": tuple(path.parent / file.expanduser() for file in options.get("plugin", ()))}


def _convert(name: str, value: Any, hint: Any) -> Any:
    if isinstance(hint, types.UnionType):
        hint = typing.get_args(hint)[0]
    if typing.get_origin(hint) is tuple:
        items = value if isinstance(value, list) else [value]
        return tuple(_convert(name, item, typing.get_args(hint)[0]) for item in items)
    if hint is str and isinstance(value, dict):
        return _spec(name, value)
    if type(value) is hint or (hint, type(value)) in ((float, int), (Path, str)):
        return hint(value)
    kind = {int: "a whole number", float: "a number", bool: "true or false"}.get(hint, "a string")
    raise ValueError(f"{name} must be {kind}, not {value!r}")


def _spec(name: str, value: Any) -> str:
    """`{type = "Anna", tables = 8}` as `Anna(tables=8)`."""
    if not isinstance(value, dict):
        return repr(value)
    if not isinstance(value.get("type"), str):
        raise ValueError(f'the table {name} needs the name of a class, as in type = "KHop"')
    fields = (f"{key.replace('-', '_')}={_spec(key, item)}" for key, item in value.items() if key != "type")
    return f"{value['type']}({', '.join(fields)})"
