"""A run's progress bar."""

from collections.abc import Mapping

from tqdm import tqdm

from jaxprec.stderr import Stderr, is_first_process, say

Metrics = Mapping[str, float]

_BAR = "{percentage:3.0f}%|{bar}| step {n_fmt}/{total_fmt}{postfix}, {remaining} left"


class Progress:
    """A bar on a terminal. In a log file, the same line once for each logged step."""

    def __init__(self, start: int, steps: int):
        self._on_terminal = Stderr().isatty() and is_first_process()
        self._steps = steps
        self._bar = tqdm(
            initial=start,
            total=steps,
            bar_format=_BAR,
            file=Stderr(),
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
        self.show_held_out(record)

    def show_held_out(self, record: Metrics) -> None:
        if scores := [f"{name[5:]} {x:.4f}" for name, x in record.items() if name[:5] == "eval_"]:
            say(f"step {record['step']}/{self._steps}, held-out {', '.join(scores)}")

    def close(self) -> None:
        self._bar.close()
