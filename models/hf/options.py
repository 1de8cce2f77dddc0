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
    """Hands out each key once, and gathers what is wrong so that one message can show it all.

    A null counts as absent, unless `take` is told what it means.
    """

    def __init__(self, values: Mapping[str, Any], prefix: str = ""):
        self._left = {key: value for key, value in values.items() if value is not None}
        self._nulls = values.keys() - self._left.keys()
        self._prefix = prefix
        self._sections: list[Options] = []
        self.problems: list[str] = []

    def take(self, key: str, kind: type, default: Any = REQUIRED, null: Any = _AS_ABSENT) -> Any:
        """In place of a bad value it gives a stand-in, and `finish` will fail."""
        if key in self._nulls and null is not _AS_ABSENT:
            return null
        value = self._left.pop(key, default)
        if value is REQUIRED:
            self.problems.append(f"It has no {self._prefix}{key}. Add it.")
        elif value is default or type(value) in ((int, float) if kind is float else (kind,)):
            return value
        else:
            self.refuse(key, value, f"It must be {_KINDS[kind]}.")
        return kind() if default is REQUIRED else default

    def take_fields(self, fields: Mapping[str, tuple]) -> dict[str, Any]:
        return {field: self.take(*option) for field, option in fields.items()}

    def section(self, key: str) -> "Options":
        self._sections.append(Options(self.take(key, dict, {}), f"{self._prefix}{key}."))
        return self._sections[-1]

    def only(self, key: str, supported: Any, *, default: Any = None) -> None:
        """An option of which we implement one value. Its default is that one, unless given."""
        value = self._left.pop(key, supported if default is None else default)
        if value != supported:
            self.refuse(key, value, f"jaxprec supports only {json.dumps(supported)}.")

    def fixed(self, supported: Mapping[str, Any]) -> None:
        for key, value in supported.items():
            self.only(key, value)

    def rename(self, **usual_names: str) -> None:
        """Options that have a second name, which wins."""
        for other, usual in usual_names.items():
            if other in self._left:
                self._left[usual] = self._left.pop(other)

    def stock_code(self, family: str) -> None:
        """Accept an `auto_map` that names the model's original code, which ours stands in for."""
        stock = (f"configuration_{family}.", f"modeling_{family}.")
        targets = self.take("auto_map", dict, {}).values()
        if other := [t for t in targets if not str(t).rpartition("--")[2].startswith(stock)]:
            advice = "jaxprec runs no code that a config names. Remove it if the code is stock."
            self.refuse("auto_map", other, advice)

    def set_aside(self, *keys: str) -> None:
        """Options that do not affect the model."""
        for key in keys:
            self._left.pop(key, None)

    def set_aside_the_rest(self) -> None:
        self._left.clear()

    def refuse(self, key: str, value: Any, advice: str) -> None:
        self.problems.append(f"{self._state(key, value)}. {advice}")

    def finish(self, source: object) -> None:
        sections = [self, *self._sections]
        problems = [problem for section in sections for problem in section.problems]
        if unknown := [s._state(*option) for s in sections for option in s._left.items()]:
            problems.append(
                f"jaxprec does not know these options: {'; '.join(unknown)}. "
                "Remove those that do not affect the model."
            )
        if problems:
            raise InputError(f"{source}: {' '.join(problems)}")

    def _state(self, key: str, value: Any) -> str:
        return f"{self._prefix}{key} is {json.dumps(value):.80}"

    def __bool__(self) -> bool:
        return bool(self._left)


def write_fields(config: Any, fields: Mapping[str, tuple]) -> dict[str, Any]:
    """The reverse of `take_fields`. transformers refuses a whole number where it wants a float."""
    values = {key: (getattr(config, field), kind) for field, (key, kind, *_) in fields.items()}
    return {key: None if value is None else kind(value) for key, (value, kind) in values.items()}
