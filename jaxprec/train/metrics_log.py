"""`metrics.jsonl`, and the same for TensorBoard."""

import contextlib
import json
import math
import os
import struct
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.record_writer import masked_crc32c

from jaxprec.parallel.hosts import is_first_process
from jaxprec.train.run_folder import METRICS, TENSORBOARD, replace_file, writing


class MetricsLog:
    """What an earlier job logged after step `start` is dropped.

    Nothing is buffered: a kill loses no step, and a full disk is an error here. In
    `SummaryWriter` it would end a thread, for which the next record would wait for ever.
    """

    def __init__(self, folder: Path, start: int):
        self._path = folder / METRICS
        drop_records_after(folder, start)
        # TensorBoard reads the files in the order of their names.
        self._events = folder / TENSORBOARD / f"events.out.tfevents.{time.time():.6f}"
        with writing(self._events):
            self._events.parent.mkdir(exist_ok=True)
        self._add_event(file_version="brain.Event:2")
        self._add_event(step=start + 1, session_log=SessionLog(status=SessionLog.START))

    def write(self, record: Mapping[str, float]) -> None:
        # JSON has no NaN.
        plain = {name: value if math.isfinite(value) else None for name, value in record.items()}
        _append(self._path, _line(plain))
        scalars = [
            {"tag": name, "simple_value": value}
            for name, value in plain.items()
            if name != "step" and value is not None
        ]
        self._add_event(step=record["step"], summary={"value": scalars})

    def sync(self) -> None:
        """Before a checkpoint, so that a power cut cannot keep it and lose the steps up to it."""
        with writing(self._path), self._path.open("ab") as file:
            os.fsync(file.fileno())

    def _add_event(self, **fields: Any) -> None:
        event = Event(wall_time=time.time(), **fields).SerializeToString()
        parts = struct.pack("<Q", len(event)), event
        _append(self._events, b"".join(x + struct.pack("<I", masked_crc32c(x)) for x in parts))


def read_records(folder: Path) -> list[dict]:
    path, records = folder / METRICS, []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        # A job that was killed may have left half a line.
        with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
            if isinstance((record := json.loads(line))["step"], int):
                records.append(record)
    return records


def drop_records_after(folder: Path, step: int) -> None:
    if is_first_process():
        kept = [_line(record) for record in read_records(folder) if record["step"] <= step]
        replace_file(folder / METRICS, b"".join(kept))


def _line(record: Mapping[str, Any]) -> bytes:
    return json.dumps(record).encode() + b"\n"


def _append(path: Path, content: bytes) -> None:
    with writing(path), path.open("ab") as file:
        file.write(content)
