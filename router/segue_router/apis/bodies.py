"""Reads HTTP bodies as clients really send them. What a body's type does not list is left out, and named."""

import re
from collections.abc import Iterable
from functools import cache
from typing import Any, TypeVar, cast

from msgspec import inspect

from segue_schemas.decoding import convert
from segue_schemas.errors import InvalidField, RequestError

IGNORED_HEADER = "Segue-Ignored-Fields"
_MOST_NAMES = 32
_MOST_NAME_CHARS = 96
_NOT_FOR_A_HEADER = re.compile(r"[^\w.\[\]$-]", re.ASCII)
_INDEX = re.compile(r"\[\d+\]")
_T = TypeVar("_T")


class Ignored:
    def __init__(self) -> None:
        self._names: dict[str, None] = {}
        self._withheld: dict[str, None] = {}
        self._pictures: dict[str, None] = {}

    def add(self, name: str) -> None:
        _note(self._names, name)

    def withhold(self, name: str) -> None:
        """For something that was meant for the model. It is named first, so that unknown fields cannot crowd it out."""
        _note(self._withheld, _INDEX.sub("[]", name))

    def note_picture(self, name: str) -> None:
        """A body is read before its model is known, so it is not yet clear whether the model will see this."""
        _note(self._pictures, _INDEX.sub("[]", name))

    def withhold_pictures(self) -> None:
        for name in self._pictures:
            self.withhold(name)

    @property
    def headers(self) -> dict[str, str]:
        return {IGNORED_HEADER: ", ".join(self._withheld | self._names)} if self._names or self._withheld else {}


def _note(names: dict[str, None], name: str) -> None:
    if len(names) < _MOST_NAMES:
        names[_NOT_FOR_A_HEADER.sub("_", name[:_MOST_NAME_CHARS])] = None


def known_fields(value: Any, kind: Any, ignored: Ignored, at: str = "") -> Any:
    """A decoded value without its nulls and without the fields that `kind` lacks, at any depth."""
    return _pruned(value, _shape(kind), ignored, at)


def read(value: Any, kind: type[_T], at: str, ignored: Ignored) -> _T:
    """A decoded value that stands `at` that field, as a `kind`."""
    return convert(known_fields(value, kind, ignored, at and _INDEX.sub("[]", at)), kind, at=at, lax=True)


def take(fields: dict[str, Any], kind: type[_T], ignored: Ignored) -> _T:
    """Takes the fields that a struct lists out of a body."""
    names = _shape(cast(Any, kind)).fields.keys() & fields.keys()
    return read({name: fields.pop(name) for name in sorted(names)}, kind, "", ignored)


def leave_out(fields: dict[str, Any], names: Iterable[str], ignored: Ignored) -> None:
    for name in names:
        if fields.pop(name, None) is not None:
            ignored.add(name)


def unsupported(name: str, advice: str = "") -> RequestError:
    return InvalidField(name, f"is not supported{advice and ': '}{advice}")


def unsupported_type(kind: object, at: str, advice: str) -> RequestError:
    return InvalidField.because(f"{at}.type", f"{kind!r:.80} is not supported, {advice}")


class _Shape:
    """The fields of any struct that may stand at some place, and the items of any list."""

    def __init__(self, kinds: list[inspect.Type]) -> None:
        kinds = [each for kind in kinds for each in (kind.types if isinstance(kind, inspect.UnionType) else [kind])]
        structs = [each for each in kinds if isinstance(each, inspect.StructType)]
        items = [each.item_type for each in kinds if isinstance(each, inspect.ListType)]
        fields = [field for struct in structs for field in struct.fields]
        self.fields = {
            name: _Shape([field.type for field in fields if field.encode_name == name])
            for name in [*(field.encode_name for field in fields), *(each.tag_field for each in structs)]
            if name
        }
        item = _Shape(items) if items else None
        self.item = item if item and item.fields else None


@cache
def _shape(kind: Any) -> _Shape:
    return _Shape([inspect.type_info(kind)])


def _pruned(value: Any, shape: _Shape, ignored: Ignored, at: str) -> Any:
    if shape.item and isinstance(value, list):
        return [_pruned(each, shape.item, ignored, f"{at}[]") for each in value]
    if not (shape.fields and isinstance(value, dict)):
        return value
    kept, prefix = {}, f"{at}." if at else ""
    for name, each in value.items():
        if each is None:
            continue
        if (inner := shape.fields.get(name)) is None:
            ignored.add(prefix + name)
        else:
            kept[name] = _pruned(each, inner, ignored, prefix + name) if inner.fields or inner.item else each
    return kept
