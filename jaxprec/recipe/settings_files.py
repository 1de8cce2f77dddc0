"""YAML and JSON files of settings, within limits that no real one comes near."""

import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError, events

from jaxprec.data.readers.files import read_json, read_text
from jaxprec.errors import InputError

MAX_DEPTH = 32
MAX_YAML_BYTES = 100_000
MAX_JSON_BYTES = 16_000_000


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        return read_json(path, MAX_JSON_BYTES)
    except InputError as error:
        # People edit these by hand, and the parser says only what it expected.
        if isinstance(syntax := error.__context__, json.JSONDecodeError):
            raise InputError(
                f"{error} There it has {syntax.doc[syntax.pos :][:12]!r}. JSON allows no comments, "
                "comma after the last item, curly quotes or no-break spaces."
            ) from None
        raise


def read_yaml(path: Path) -> Any:
    return parse_yaml(read_text(path, MAX_YAML_BYTES), str(path))


def parse_yaml(text: str, source: str, *, typed: bool = True) -> Any:
    """Unless `typed`, every value is a string."""
    # Text pasted from a web page is often indented with no-break spaces.
    text = text.replace("\N{NO-BREAK SPACE}", " ")
    # A spreadsheet pads lines with tabs, which YAML allows and ruamel does not.
    text = "\n".join(line.rstrip(" \t") for line in text.split("\n"))
    try:
        _check_expansion(text, source)
        return (_yaml() if typed else YAML(typ="base", pure=True)).load(text)
    except InputError:
        raise
    except (YAMLError, ValueError, TypeError, KeyError, AssertionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{source}, line {mark.line + 1}" if mark and "\n" in text else source
        problem = getattr(error, "problem", None) or str(error).partition("\n")[0]
        fix = next((fix for sign, fix in _FIXES.items() if sign in problem), "")
        raise InputError(f"{where} is not valid YAML: {problem:.200}.{fix}") from None


def to_yaml(values: Mapping[str, Any]) -> str:
    yaml, text = _yaml(), io.StringIO()
    yaml.default_flow_style = False
    # Unescaped, a no-break space or a line separator would read back as a space.
    yaml.allow_unicode = json.dumps(values, ensure_ascii=False, default=str).isprintable()
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump(values, text)
    return text.getvalue()


_FIXES = {
    "'\\t'": " Indent with spaces, not tabs.",
    "'`'": " Remove Markdown's ``` lines.",
    "escape": " Put a path with backslashes in single quotes, or in none.",
    "another document": " Keep one, and remove the `---` between them.",
}


def _yaml() -> YAML:
    # The pure loader is YAML 1.2, in which 1e-4 is a number. It also refuses a repeated key.
    return YAML(typ="safe", pure=True)


def _check_expansion(text: str, source: str) -> None:
    """Measures the document as if its aliases were written out, without doing that."""
    size, anchors = 0, {}
    # For each collection that is open: its anchor, where it began, and its levels so far.
    opened: list[list[Any]] = [[None, 0, 0]]
    for event in _yaml().parse(text):
        levels = 0
        if isinstance(event, events.CollectionStartEvent):
            opened.append([event.anchor, size, 0])
            anchors[event.anchor] = (0, MAX_DEPTH + 1)  # An alias inside it would never end.
            size += 1
        elif isinstance(event, events.CollectionEndEvent):
            anchor, start, inner = opened.pop()
            levels = inner + 1
            anchors[anchor] = (size - start, levels)
        elif isinstance(event, events.ScalarEvent):
            anchors[event.anchor] = (len(event.value) + 1, 0)
            size += len(event.value) + 1
        elif isinstance(event, events.AliasEvent):
            more, levels = anchors.get(event.anchor, (0, 0))
            size += more
        opened[-1][2] = max(opened[-1][2], levels)
        if len(opened) - 1 + levels > MAX_DEPTH:
            raise InputError(
                f"{source} is nested deeper than the {MAX_DEPTH} levels that a recipe may have. "
                "Check that it is the right file."
            )
        if size > MAX_YAML_BYTES:
            raise InputError(
                f"{source} is larger than {MAX_YAML_BYTES:,} bytes with its aliases written out. "
                "Remove those that repeat so much."
            )
