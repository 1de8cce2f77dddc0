"""The keys of a `config.json`. Each is honoured or refused by name; none is ignored."""

import json
from collections.abc import Mapping
from typing import Any

from jaxprec.errors import InputError

REQUIRED: Any = object()
_AS_ABSENT: Any = object()
_KINDS = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    dict: "an object",
    list: "a list",
}


class Options:
    """Hands out each key once. A null counts as absent, unless `take` is told what it means."""

    def __init__(self, values: Mapping[str, Any], source: str, prefix: str = ""):
        self._left = {key: value for key, value in values.items() if value is not None}
        self._nulls = values.keys() - self._left.keys()
        self._source, self._prefix = source, prefix

    def take(self, key: str, kind: type, default: Any = REQUIRED, null: Any = _AS_ABSENT) -> Any:
        if key in self._nulls and null is not _AS_ABSENT:
            return null
        value = self._left.pop(key, default)
        if value is REQUIRED:
            raise InputError(f"{self._source} has no {self._prefix}{key}. Add it.")
        if value is not default and type(value) not in ((int, float) if kind is float else (kind,)):
            raise self.error(key, value, f"It must be {_KINDS[kind]}.")
        return value

    def take_fields(self, fields: Mapping[str, tuple]) -> dict[str, Any]:
        return {field: self.take(*option) for field, option in fields.items()}

    def section(self, key: str) -> "Options":
        return Options(self.take(key, dict, {}), self._source, f"{self._prefix}{key}.")

    def only(self, key: str, supported: Any, *, default: Any = None) -> None:
        """An option of which we implement one value. Its default is that one, unless given."""
        value = self._left.pop(key, supported if default is None else default)
        if value != supported:
            raise self.error(key, value, f"jaxprec supports only {json.dumps(supported)}.")

    def rename(self, **usual_names: str) -> None:
        """Options that have a second name, which wins."""
        for other, usual in usual_names.items():
            if other in self._left:
                self._left[usual] = self._left.pop(other)

    def stock_code(self, family: str) -> None:
        """Accept an `auto_map` that names the model's original code, which ours stands in for."""
        stock = (f"configuration_{family}.", f"modeling_{family}.")
        for target in self.take("auto_map", dict, {}).values():
            if not str(target).rpartition("--")[2].startswith(stock):
                raise self.error("auto_map", target, "jaxprec runs no code that a config names.")

    def set_aside(self, *keys: str) -> None:
        """Options that do not affect the model."""
        for key in keys:
            self._left.pop(key, None)

    def finish(self) -> None:
        for key, value in self._left.items():
            advice = (
                "jaxprec does not know that option. If it does not affect the model, remove it."
            )
            raise self.error(key, value, advice)

    def error(self, key: str, value: Any, advice: str) -> InputError:
        return InputError(
            f"{self._source}: {self._prefix}{key} is {json.dumps(value):.80}. {advice}"
        )

    def __bool__(self) -> bool:
        return bool(self._left)


def write_fields(config: Any, fields: Mapping[str, tuple]) -> dict[str, Any]:
    """The reverse of `take_fields`. transformers refuses a whole number where it wants a float."""
    values = {key: (getattr(config, field), kind) for field, (key, kind, *_) in fields.items()}
    return {key: None if value is None else kind(value) for key, (value, kind) in values.items()}
