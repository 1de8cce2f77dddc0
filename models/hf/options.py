"""The keys of a `config.json`. Each is honoured or refused by name; none is ignored."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxprec.data.files import find_file, read_text
from jaxprec.errors import InputError

REQUIRED: Any = object()
_KINDS = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    dict: "an object",
    list: "a list",
}


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(find_file(path)))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}, is not valid JSON: {error.msg}.") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} must hold a JSON object, not {type(value).__name__}.")
    return value


class Options:
    """Hands out each key once. A null counts as absent, as it does in transformers."""

    def __init__(self, values: Mapping[str, Any], source: str, prefix: str = ""):
        self._left = {key: value for key, value in values.items() if value is not None}
        self._source, self._prefix = source, prefix

    def take(self, key: str, kind: type, default: Any = REQUIRED) -> Any:
        value = self._left.pop(key, default)
        if value is REQUIRED:
            raise InputError(f"{self._source} has no {self._prefix}{key}. Add it.")
        if value is not default and type(value) not in ((int, float) if kind is float else (kind,)):
            raise self.error(key, value, f"It must be {_KINDS[kind]}.")
        return value

    def take_fields(self, fields: Mapping[str, tuple[str, type, Any]]) -> dict[str, Any]:
        return {field: self.take(*option) for field, option in fields.items()}

    def section(self, key: str) -> "Options":
        return Options(self.take(key, dict, {}), self._source, f"{self._prefix}{key}.")

    def only(self, key: str, supported: Any, *, default: Any = None) -> None:
        """An option of which we implement one value. Its default is that one, unless given."""
        value = self._left.pop(key, supported if default is None else default)
        if value != supported:
            raise self.error(key, value, f"jaxprec supports only {json.dumps(supported)}.")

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
