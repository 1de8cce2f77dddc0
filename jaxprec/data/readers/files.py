"""Finding one file, and reading it whole as text or JSON."""

import json
import os
from pathlib import Path
from typing import Any

from jaxprec.data.readers.chunks import decode, read_chunks
from jaxprec.errors import InputError, suggest

PathLike = str | os.PathLike[str]

_BUNDLED_PREFIX = "bundled:"
_BUNDLED = Path(__file__).parents[1] / "bundled"
# The largest tokenizer.json and safetensors index in use are some tens of megabytes.
_LARGEST_TEXT = 256 << 20
_DEEPEST_JSON = 100


def find_file(path: PathLike) -> Path:
    """The file that `path` or "bundled:NAME" names, which must exist and hold something."""
    name = os.fspath(path)
    if name.startswith(_BUNDLED_PREFIX):
        choices = {_BUNDLED_PREFIX + file.name: file for file in sorted(_BUNDLED.glob("*.gz"))}
        if name not in choices:
            raise InputError(f"There is no {name!r}. {suggest(name, choices)}")
        return choices[name]
    file = Path(os.path.expanduser(name))
    try:
        size = file.stat().st_size
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(
            f"The file {name} does not exist. Check the path; it starts from {Path.cwd()}."
        ) from None
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror}.") from None
    if not file.is_file():
        kind = "a folder" if file.is_dir() else "a pipe or a device"
        raise InputError(f"{name} is {kind}. Give the path of one ordinary file.")
    if size == 0:
        raise InputError(f"The file {name} is empty. Download or write it again.")
    return file


def read_text(path: Path, limit: int = _LARGEST_TEXT) -> str:
    """`limit` is in bytes, once unpacked. Reading stops there."""
    text = bytearray()
    for chunk in read_chunks(path):
        text += chunk
        if len(text) > limit:
            raise InputError(
                f"{path} is too large: a file of its kind may have up to {limit:,} bytes. "
                "Check that it is the right file."
            )
    return decode(path, bytes(text))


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
