"""One field of each row of JSONL or Parquet."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from jaxprec.data.readers import text
from jaxprec.data.readers.text import Advance, LineError, Texts, read_chunks
from jaxprec.errors import InputError, require_extra
from jaxprec.files import refuse_lfs_pointer

_USUAL_FIELDS = ("text", "sequence")
_LONGEST_LINE = 1 << 30
_PARQUET_BATCH = 1 << 20
_ONE_TO_A_LINE = 'Write one whole object to a line, like {"text": "..."}.'
_DECODER = json.JSONDecoder(strict=False)


def parse_jsonl(path: Path, chunks: Iterator[bytes], field: str | None) -> Iterator[Texts]:
    """With no `field`, the file's first line chooses it, even if `chunks` begin later."""
    if field is None:
        first = (row for rows in _objects(path, read_chunks(path)) for _, row in rows)
        field = _usual_field(next(first, {}))
    for rows in _objects(path, chunks):
        texts = []
        for number, row in rows:
            if not isinstance(value := row.get(field), str):
                raise LineError(path, number, _problem(field, row, value))
            # JSON can spell half a surrogate pair, which has no UTF-8 form.
            texts.append(value.encode(errors="replace"))
        yield Texts(texts)


def parse_parquet(
    path: Path, field: str | None, start: int, stop: int, advance: Advance
) -> Iterator[Texts]:
    """The row groups from `start` to `stop`, taking them all to be of one size."""
    require_extra("parquet", "pyarrow")
    import pyarrow.parquet

    refuse_lfs_pointer(text.read_head(path), path)
    # Given a name, pyarrow would choose a file system for it, perhaps a cloud's.
    with text.reading(path, "not Parquet, or is cut off or damaged"), path.open("rb") as file:
        table = pyarrow.parquet.ParquetFile(
            file, pre_buffer=False, buffer_size=_PARQUET_BATCH, page_checksum_verification=True
        )
        names, size, groups = table.schema_arrow.names, path.stat().st_size, table.num_row_groups
        if (field := field or _usual_field(names)) not in names:
            raise InputError(f"{path}: {_problem(field, names, None)}")
        above = 0
        for group, about in enumerate(map(table.metadata.row_group, range(groups))):
            if not start <= group * size // groups < stop:
                above += about.num_rows
                continue
            rows = min(about.num_rows * _PARQUET_BATCH // max(about.total_byte_size, 1) + 1, 4096)
            for batch in table.iter_batches(rows, [group], [field], use_threads=False):
                column = batch.column(batch.schema.names.index(field))
                if None in (texts := _as_utf8(column)):
                    problem = _problem(field, names, column[at := texts.index(None)].as_py())
                    raise InputError(f"{path}, row {above + at + 1}: {problem}")
                above += len(texts)
                yield Texts(texts)
            advance(size // groups)


def _as_utf8(column: Any) -> list:
    """None where a value is no text. Hive and Impala write strings as plain bytes."""
    if column.type in ("string", "large_string"):
        column.validate(full=True)
        return column.cast("large_binary").to_pylist()
    xs = (x.encode() if type(x) is str else x for x in column.to_pylist())
    return [x if type(x) is bytes and x.decode(errors="ignore").encode() == x else None for x in xs]


def _objects(path: Path, chunks: Iterator[bytes]) -> Iterator[Iterator[tuple[int, dict]]]:
    for first, chunk in text.whole_lines(path, chunks, _LONGEST_LINE, _ONE_TO_A_LINE):
        lines = enumerate(text.decode(path, chunk, first).split("\n"), first)
        stripped = ((number, line.strip().removesuffix("\x1a")) for number, line in lines)
        yield ((number, _parse_object(path, number, line)) for number, line in stripped if line)


def _parse_object(path: Path, number: int, line: str) -> dict:
    try:
        if isinstance(row := _DECODER.decode(line), dict):
            return row
        problem = "not an object"
    except (ValueError, RecursionError) as error:
        problem = getattr(error, "msg", str(error))
    raise LineError(path, number, f"{line[:40]!r} is not JSONL ({problem}). {_ONE_TO_A_LINE}")


def _usual_field(names: Collection[str]) -> str | None:
    loosely = (name for usual in _USUAL_FIELDS for name in names if name.strip().lower() == usual)
    return next((name for name in (*_USUAL_FIELDS, *loosely) if name in names), None)


def _problem(field: str | None, names: Collection[str], value: object) -> str:
    if field in names:
        problem = f"{field!r} must be a string, not {value!r:.40}. Remove the row, or name"
    else:
        wanted = repr(field) if field else " or ".join(map(repr, _USUAL_FIELDS))
        problem = f"there is no field {wanted}, only {list(names)[:20]}. Name"
    return f"{problem} the field to train on in data.field."
