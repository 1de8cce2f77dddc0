"""A run's progress bar."""

from collections.abc import Mapping

from tqdm import tqdm

from jaxprec.stderr import Stderr, is_first_process, say
from jaxprec.train.numerics.report import extremes

_BAR = "{percentage:3.0f}%|{bar}| step {n_fmt}/{total_fmt}{postfix}, {remaining} left"


class Progress(tqdm):
    """A bar on a terminal. In a log file, the same line once for each logged step."""

    def __init__(self, start: int, steps: int):
        self._steps, is_hidden = steps, not (Stderr().isatty() and is_first_process())
        style: dict = {"bar_format": _BAR, "dynamic_ncols": True, "smoothing": 0.05}
        super().__init__(initial=start, total=steps, file=Stderr(), disable=is_hidden, **style)

    def show(self, record: Mapping[str, float]) -> None:
        status = f"loss {record['loss']:.4f} (max {record['max_loss']:.4f}), "
        status += f"max grad {record['max_grad_norm']:.3g}, "
        status += f"{record['tokens_per_second']:,.0f} tokens/s"
        if record["skipped_steps"]:
            status += f", {record['skipped_steps']} skipped"
        if self.disable:
            left = self.format_interval((self._steps - record["step"]) * record["seconds_per_step"])
            say(f"step {record['step']}/{self.total}, {status}, {left} left")
        self.set_postfix_str(status)
        if numerics := extremes(record):
            say(f"step {record['step']}/{self.total}, extremes: {numerics}")
        self.show_held_out(record)

    def show_held_out(self, record: Mapping[str, float]) -> None:
        if scores := [f"{name[5:]} {x:.4f}" for name, x in record.items() if name[:5] == "eval_"]:
            say(f"step {record['step']}/{self.total}, held-out {', '.join(scores)}")
