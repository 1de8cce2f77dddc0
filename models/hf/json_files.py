"""Reading a checkpoint's JSON files, which people edit by hand."""

import re
from pathlib import Path
from typing import Any

import pydantic_core

from jaxprec.data.readers.paths import find_file
from jaxprec.data.readers.text import read_text
from jaxprec.errors import InputError


def read_json(path: Path, limit: int = 16_000_000) -> dict[str, Any]:
    text = read_text(find_file(path), limit)
    try:
        # Unlike `json`, it limits the nesting, so nothing that walks the value overflows the stack.
        value = pydantic_core.from_json(text)
    except ValueError as error:
        problem, line, column, _ = re.split(r" at line (\d+) column (\d+)", str(error))
        rest = text.encode().split(b"\n")[int(line) - 1][max(int(column) - 1, 0) :]
        raise InputError(
            f"{path}, line {line}, is not valid JSON: {problem}. There it has "
            f"{rest.decode(errors='replace')[:12]!r}. Use no comments, comma after the last item, "
            "curly quotes, no-break spaces or thousands of digits, and nest up to 200 levels."
        ) from None
    if not isinstance(value, dict):
        raise InputError(f"{path} must hold a JSON object, not {type(value).__name__}.")
    return value
