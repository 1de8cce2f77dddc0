"""One field of each row of JSONL or Parquet."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from jaxprec.data.readers.text import (
    Advance,
    LineError,
    Texts,
    decode,
    read_chunks,
    reading,
    whole_lines,
)
from jaxprec.errors import InputError, require_extra

_USUAL_FIELDS = ("text", "sequence")
_LONGEST_LINE = 1 << 30
_PARQUET_BATCH = 1 << 20
_ONE_TO_A_LINE = 'Write one whole object to a line, like {"text": "..."}.'
_DECODER = json.JSONDecoder(strict=False)


def parse_jsonl(path: Path, chunks: Iterator[bytes], field: str | None) -> Iterator[Texts]:
    """With no `field`, the file's first line chooses it, even if `chunks` begin later."""
    if field is None:
        first = (rows[0][1] for rows in _objects(path, read_chunks(path)) if rows)
        field = _usual_field(next(first, {}))
    for rows in _objects(path, chunks):
        for number, row in rows:
            if field not in row:
                raise LineError(path, number, _no_field(field, row))
            if not isinstance(row[field], str):
                raise LineError(path, number, _not_a_string(field, row[field]))
        # JSON can spell half a surrogate pair, which has no UTF-8 form.
        yield Texts([row[field].encode(errors="replace") for _, row in rows])


def parse_parquet(
    path: Path, field: str | None, start: int, stop: int, advance: Advance
) -> Iterator[Texts]:
    """The row groups from `start` to `stop`, taking them to be equal shares of the file."""
    require_extra("parquet", "pyarrow")
    import pyarrow
    import pyarrow.parquet

    # Given a name, pyarrow would choose a file system for it, perhaps a cloud's.
    with reading(path), path.open("rb") as file:
        try:
            table = pyarrow.parquet.ParquetFile(file, pre_buffer=False, buffer_size=_PARQUET_BATCH)
            names, size, above = table.schema_arrow.names, path.stat().st_size, 0
            if (field := field or _usual_field(names)) not in names:
                raise InputError(f"{path}: {_no_field(field, names)}")
            for group in range(table.num_row_groups):
                if start <= group * size // table.num_row_groups < stop:
                    yield from _read_group(path, table, group, field, above)
                    advance(size // table.num_row_groups)
                above += table.metadata.row_group(group).num_rows
        except pyarrow.ArrowException as error:
            raise InputError(
                f"{path} is not Parquet, or is cut off or damaged ({error}). Get a new copy."
            ) from None


def _read_group(path: Path, table: Any, group: int, field: Any, above: int) -> Iterator[Texts]:
    about = table.metadata.row_group(group)
    rows = min(about.num_rows * _PARQUET_BATCH // max(about.total_byte_size, 1) + 1, 4096)
    for batch in table.iter_batches(rows, [group], [field], use_threads=False):
        values = batch.column(0).to_pylist()
        for number, value in enumerate(values, above + 1):
            if not isinstance(value, str):
                raise InputError(f"{path}, row {number}: {_not_a_string(field, value)}")
        above += len(values)
        yield Texts([value.encode() for value in values])


def _objects(path: Path, chunks: Iterator[bytes]) -> Iterator[list[tuple[int, dict]]]:
    for first, text in whole_lines(path, chunks, _LONGEST_LINE, _ONE_TO_A_LINE):
        lines = enumerate(decode(path, text, first).split("\n"), first)
        stripped = ((number, line.strip().removesuffix("\x1a")) for number, line in lines)
        yield [(number, _parse_object(path, number, line)) for number, line in stripped if line]


def _parse_object(path: Path, number: int, line: str) -> dict:
    try:
        row = _DECODER.decode(line)
    except (ValueError, RecursionError) as error:
        problem = getattr(error, "msg", str(error))
    else:
        if isinstance(row, dict):
            return row
        problem = "not an object"
    raise LineError(path, number, f"{line[:40]!r} is not JSONL ({problem}). {_ONE_TO_A_LINE}")


def _usual_field(names: Collection[str]) -> str | None:
    return next((name for name in _USUAL_FIELDS if name in names), None)


def _no_field(field: str | None, names: Collection[str]) -> str:
    wanted = repr(field) if field else " or ".join(map(repr, _USUAL_FIELDS))
    return (
        f"there is no field {wanted}, only {list(names)[:20]}. "
        "Name the one to train on in data.field."
    )


def _not_a_string(field: str | None, value: object) -> str:
    return (
        f"{field!r} must be a string, not {value!r:.40}. "
        "Remove the row, or name another field in data.field."
    )
