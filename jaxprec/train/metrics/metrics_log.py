"""`metrics.jsonl`, and the same for TensorBoard."""

import contextlib
import json
import math
import os
import struct
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.record_writer import masked_crc32c

from jaxprec.runs.run_folder import METRICS, TENSORBOARD, reading, replace_file, writing


class MetricsLog:
    """What an earlier job logged after step `start` is dropped.

    Nothing is buffered: a kill loses no step, and a full disk is an error here. In
    `SummaryWriter` it would end a thread, for which the next record would wait for ever.
    """

    def __init__(self, folder: Path, start: int):
        self._path = folder / METRICS
        _rewrite(folder, [record for record in read_records(folder) if record["step"] <= start])
        # TensorBoard reads the files in the order of their names.
        self._events = folder / TENSORBOARD / f"events.out.tfevents.{time.time():.6f}"
        with writing(self._events):
            self._events.parent.mkdir(exist_ok=True)
        self._add_event(file_version="brain.Event:2")
        self._add_event(step=start + 1, session_log=SessionLog(status=SessionLog.START))

    def write(self, record: Mapping[str, float]) -> None:
        _append(self._path, _line(_plain(record)))
        self._add_scalars(record)

    def amend(self, record: Mapping[str, float]) -> None:
        """Add to the record of the last step that was logged."""
        records = {old["step"]: old for old in read_records(self._path.parent)}
        records[record["step"]] = records.get(record["step"], {}) | _plain(record)
        _rewrite(self._path.parent, records.values())
        self._add_scalars(record)

    def sync(self) -> None:
        """Before a checkpoint, so that a power cut cannot keep it and lose the steps up to it."""
        with writing(self._path), self._path.open("ab") as file:
            os.fsync(file.fileno())

    def _add_scalars(self, record: Mapping[str, float]) -> None:
        scalars = [
            {"tag": name, "simple_value": value}
            for name, value in _plain(record).items()
            if name != "step" and value is not None
        ]
        self._add_event(step=record["step"], summary={"value": scalars})

    def _add_event(self, **fields: Any) -> None:
        event = Event(wall_time=time.time(), **fields).SerializeToString()
        parts = struct.pack("<Q", len(event)), event
        _append(self._events, b"".join(x + struct.pack("<I", masked_crc32c(x)) for x in parts))


def read_records(folder: Path) -> list[dict]:
    lines, records = [], []
    with reading(path := folder / METRICS), contextlib.suppress(FileNotFoundError):
        lines = path.read_bytes().splitlines()
    for line in lines:
        # A job that was killed may have left half a line.
        with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
            if isinstance((record := json.loads(line))["step"], int):
                records.append(record)
    return records


def _rewrite(folder: Path, records: Iterable[Mapping[str, Any]]) -> None:
    replace_file(folder / METRICS, b"".join(map(_line, records)))


def _plain(record: Mapping[str, float]) -> dict[str, float | None]:
    """JSON has no NaN."""
    return {name: value if math.isfinite(value) else None for name, value in record.items()}


def _line(record: Mapping[str, Any]) -> bytes:
    return json.dumps(record).encode() + b"\n"


def _append(path: Path, content: bytes) -> None:
    with writing(path), path.open("ab") as file:
        file.write(content)
