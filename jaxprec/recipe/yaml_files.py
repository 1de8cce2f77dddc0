"""Reading and writing a recipe's YAML, within limits that no real one comes near."""

import io
import json
from collections.abc import Mapping
from typing import Any

import jax
from ruamel.yaml import YAML, CollectionNode, YAMLError
from ruamel.yaml.composer import MaxDepthExceededError

from jaxprec.errors import InputError

MAX_DEPTH = 32
MAX_BYTES = 100_000

_FIXES = {
    "'\\t'": " Indent with spaces, not tabs.",
    "'`'": " Remove Markdown's ``` lines.",
    "escape": " Put a path with backslashes in single quotes, or in none.",
    "another document": " Keep one, and remove the `---` between them.",
}


def parse_yaml(text: str, source: str, *, typed: bool = True) -> Any:
    """Unless `typed`, every value is a string."""
    # Text pasted from a web page is often indented with no-break spaces.
    text = text.replace("\N{NO-BREAK SPACE}", " ")
    # A spreadsheet pads lines with tabs, which YAML allows and ruamel does not.
    text = "\n".join(line.rstrip(" \t") for line in text.split("\n"))
    try:
        _check_aliases(_yaml().compose(text), source)
        return _yaml("safe" if typed else "base").load(text)
    except InputError:
        raise
    except MaxDepthExceededError:
        raise InputError(
            f"{source} is nested deeper than the {MAX_DEPTH} levels that a recipe may have. "
            "Check that it is the right file."
        ) from None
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


def _yaml(kind: str = "safe") -> YAML:
    # The pure loader is YAML 1.2, in which 1e-4 is a number. It also refuses a repeated key.
    yaml = YAML(typ=kind, pure=True)
    yaml.max_depth = MAX_DEPTH + 1  # It counts a scalar as a level.
    return yaml


def _check_aliases(root: Any, source: str) -> None:
    """ruamel's limit does not follow aliases, which can multiply a document's size and depth."""
    level, size = jax.tree.leaves(root), 0
    for _ in range(MAX_DEPTH + 1):
        if (size := size + sum(len(node.value) for node in level)) > MAX_BYTES:
            raise InputError(
                f"{source} is larger than {MAX_BYTES:,} bytes with its aliases written out. "
                "Remove those that repeat so much."
            )
        level = jax.tree.leaves([node.value for node in level if isinstance(node, CollectionNode)])
    if level:
        raise MaxDepthExceededError
