"""Where a run's records go. Every run gets those in `TRACKERS`, and `fit` takes more.

Nothing is buffered, so a kill loses no step and a full disk is an error at once.
"""

import abc
import contextlib
import json
import os
import struct
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.record_writer import masked_crc32c

from jaxprec.runs.run_folder import METRICS, TENSORBOARD, reading, replace_file, writing

Values = Mapping[str, Any]
"""A step's number, as "step", and its scalars. One that is not finite is None."""


class Tracker(abc.ABC):
    """Only process 0 calls it. A `JaxprecError` from `write` saves the run and stops it."""

    def open(self, folder: Path, start: int) -> None:  # noqa: B027
        """Called first. What an earlier command logged after step `start` no longer counts."""

    @abc.abstractmethod
    def write(self, values: Values) -> None: ...

    def amend(self, values: Values) -> None:
        """Add to the step that the run resumes from."""
        self.write(values)

    def sync(self) -> None:  # noqa: B027
        """Called before a checkpoint, so that a power cut cannot keep that and lose the log."""

    def close(self, failed: bool) -> None:  # noqa: B027
        """Called last, however the command ends, if `open` was called."""


class JsonLines(Tracker):
    """`metrics.jsonl`."""

    def open(self, folder: Path, start: int) -> None:
        self._path = folder / METRICS
        self._rewrite(old for old in read_records(folder) if start and old["step"] <= start)

    def write(self, values: Values) -> None:
        _append(self._path, f"{json.dumps(values)}\n".encode())

    def amend(self, values: Values) -> None:
        records = {old["step"]: old for old in read_records(self._path.parent)}
        records.setdefault(values["step"], {}).update(values)
        self._rewrite(records.values())

    def sync(self) -> None:
        with writing(self._path), self._path.open("ab") as file:
            os.fsync(file.fileno())

    def _rewrite(self, records: Iterable[Values]) -> None:
        replace_file(self._path, "".join(f"{json.dumps(x)}\n" for x in records).encode())


class TensorBoard(Tracker):
    """Not `SummaryWriter`: a full disk would end its thread, and the next record wait for ever."""

    def open(self, folder: Path, start: int) -> None:
        # TensorBoard reads the files in the order of their names.
        self._path = folder / TENSORBOARD / f"events.out.tfevents.{time.time():.6f}"
        with writing(self._path):
            self._path.parent.mkdir(exist_ok=True)
        self._add_event(file_version="brain.Event:2")
        self._add_event(step=start + bool(start), session_log=SessionLog(status=SessionLog.START))

    def write(self, values: Values) -> None:
        scalars = [
            {"tag": name, "simple_value": value}
            for name, value in values.items()
            if name != "step" and value is not None
        ]
        self._add_event(step=values["step"], summary={"value": scalars})

    def _add_event(self, **fields: Any) -> None:
        event = Event(wall_time=time.time(), **fields).SerializeToString()
        framed = struct.pack("<Q", len(event)), event
        _append(self._path, b"".join(x + struct.pack("<I", masked_crc32c(x)) for x in framed))


TRACKERS = (JsonLines, TensorBoard)


def read_records(folder: Path) -> list[dict]:
    """Those in a run's `metrics.jsonl`."""
    lines, records = [], []
    with reading(path := folder / METRICS), contextlib.suppress(FileNotFoundError):
        lines = path.read_bytes().splitlines()
    for line in lines:
        # A job that was killed may have left half a line.
        with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
            if isinstance((record := json.loads(line))["step"], int):
                records.append(record)
    return records


def _append(path: Path, content: bytes) -> None:
    with writing(path), path.open("ab") as file:
        file.write(content)
