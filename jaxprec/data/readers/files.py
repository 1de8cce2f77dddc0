"""Finding one file, and reading it whole as text or JSON."""

import json
from pathlib import Path
from typing import Any

from jaxprec.data.readers.paths import find_file as find_file
from jaxprec.data.readers.text import read_text as read_text
from jaxprec.errors import InputError
from jaxprec.files import PathLike as PathLike

# The largest tokenizer.json and safetensors index in use are some tens of megabytes.
_LARGEST_TEXT = 256 << 20
_DEEPEST_JSON = 100


def read_json(path: Path, limit: int = _LARGEST_TEXT) -> dict[str, Any]:
    text = read_text(find_file(path), limit)
    try:
        value = parse_json(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}, is not valid JSON: {error.msg}.") from None
    except InputError as error:
        raise InputError(
            f"{path} cannot be read: {error}. Check that it is the right file."
        ) from None
    if not isinstance(value, dict):
        raise InputError(f"{path} must hold a JSON object, not {type(value).__name__}.")
    return value


def parse_json(text: str, decoder: json.JSONDecoder = json.JSONDecoder()) -> Any:  # noqa: B008
    """Raises `JSONDecodeError` for bad syntax, and `InputError` past a limit."""
    too_deep = f"JSON may be nested up to {_DEEPEST_JSON} levels deep"
    try:
        value = decoder.decode(text)
    except json.JSONDecodeError:
        raise
    except RecursionError:
        raise InputError(too_deep) from None
    except ValueError:
        raise InputError("a number has thousands of digits") from None
    level = [value]
    for _ in range(_DEEPEST_JSON + 1):
        nested = [x.values() if type(x) is dict else x for x in level if type(x) in (dict, list)]
        if not nested:
            return value
        level = [item for items in nested for item in items]
    raise InputError(too_deep)
