"""Telling how a run goes: messages and the progress bar."""

import sys
from collections.abc import Mapping

from tqdm import tqdm

from jaxprec.parallel.hosts import is_first_process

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
