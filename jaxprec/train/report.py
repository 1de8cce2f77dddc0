"""Telling how a run goes: the progress bar, `metrics.jsonl` and TensorBoard."""

import contextlib
import json
import math
import sys
from collections.abc import Mapping
from pathlib import Path

from tensorboardX import SummaryWriter
from tqdm import tqdm

from jaxprec.parallel.hosts import is_first_process
from jaxprec.train.run_folder import METRICS, TENSORBOARD, replace_text

Metrics = Mapping[str, float]

_BAR = "{percentage:3.0f}%|{bar}| step {n_fmt}/{total_fmt}{postfix}, {remaining} left"


def say(message: str) -> None:
    for line in message.splitlines() if is_first_process() else ():
        tqdm.write(f"jaxprec: {line}", file=sys.stderr)


class Progress:
    """A bar on a terminal. In a log file, the same line once for each logged step."""

    def __init__(self, start: int, steps: int):
        self._on_terminal = sys.stderr.isatty() and is_first_process()
        self._steps = steps
        self._bar = tqdm(
            initial=start,
            total=steps,
            bar_format=_BAR,
            dynamic_ncols=True,
            smoothing=0.05,
            disable=not self._on_terminal,
        )

    def advance(self) -> None:
        self._bar.update()

    def show(self, record: Metrics, seconds_left: float) -> None:
        status = f"loss {record['loss']:.4f}, {record['tokens_per_second']:,.0f} tokens/s"
        if record["skipped_steps"]:
            status += f", {record['skipped_steps']} skipped"
        self._bar.set_postfix_str(status)
        step = f"step {record['step']}/{self._steps}"
        if not self._on_terminal:
            say(f"{step}, {status}, {tqdm.format_interval(seconds_left)} left")
        held_out = {name[5:]: x for name, x in record.items() if name.startswith("eval_")}
        if held_out:
            say(f"{step}, held-out {', '.join(f'{name} {x:.4f}' for name, x in held_out.items())}")

    def close(self) -> None:
        self._bar.close()


class MetricsLog:
    """Both logs of a run folder. What an earlier job logged after step `start` is dropped."""

    def __init__(self, folder: Path, start: int):
        self._path = folder / METRICS
        lines = self._path.read_text("utf-8", "replace").splitlines() if self._path.exists() else []
        kept = []
        for line in lines:
            # A job that was killed may have left half a line.
            with contextlib.suppress(ValueError):
                if json.loads(line)["step"] <= start:
                    kept.append(line + "\n")
        replace_text(self._path, "".join(kept))
        self._events = SummaryWriter(str(folder / TENSORBOARD), purge_step=start + 1, flush_secs=10)

    def write(self, record: Metrics) -> None:
        # JSON has no NaN.
        plain = {name: value if math.isfinite(value) else None for name, value in record.items()}
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(plain) + "\n")
        for name, value in plain.items():
            if name != "step" and value is not None:
                self._events.add_scalar(name, value, record["step"])

    def close(self) -> None:
        self._events.close()
