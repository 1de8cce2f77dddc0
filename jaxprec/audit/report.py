"""What an audit found."""

import dataclasses
import json
import linecache
import math
import textwrap
from typing import Any

from jaxprec.formats import FORMATS
from jaxprec.policy import Policy

_MOST_LISTED = 8


@dataclasses.dataclass(frozen=True, kw_only=True)
class Finding:
    """One line of source that breaks one rule.

    Attributes:
      file, line: The innermost line of your own code. For a gradient, the forward line behind it.
      inside: The library's function and line, if the operation is there.
      module: The first of `modules`, in all of which this line does the same.
      count: The operations that were grouped into this finding.
      error: The largest relative error that was measured to come from it. A NaN's is infinite.
      stored: The argument or constant whose own dtype is the fault, if one is.
      waiver: The reason for which it was waived.
    """

    rule: str
    file: str
    line: int
    inside: str | None
    modules: tuple[str, ...]
    count: int
    problem: str
    fix: str
    waiver: str | None = None
    error: float | None = None
    stored: str | None = None

    @property
    def module(self) -> str:
        return self.modules[0]

    def __str__(self) -> str:
        more = f" and {len(self.modules) - 1} more" if len(self.modules) > 1 else ""
        lines = [
            linecache.getline(self.file, self.line).strip(),
            self.inside and f"in {self.inside}",
        ]
        lines += [f"Waived: {self.waiver}"] if self.waiver else [self.problem, f"Fix: {self.fix}"]
        wrap = textwrap.TextWrapper(
            100, "    ", "    ", break_long_words=False, break_on_hyphens=False
        )
        title = f"{self.file}:{self.line}: {self.rule} in {self.module or '(no module)'}{more}"
        return "\n".join([title, *(wrap.fill(line) for line in lines if line)])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Report:
    """Print it, or read its fields.

    Attributes:
      harmless: What a rule matched, but was measured to do no harm with these inputs.
      not_checked: The operations that the audit cannot see into, and where they are.
      errors: Given real inputs, each output's distance from that of the program in FP32: relative
        for floats, and for other dtypes the fraction of the elements that differ. An output that
        holds a NaN is infinitely far.
      left_narrow: The operations that the FP32 run could not widen, whose rounding `errors` miss.
      layer_decibels: Given a model too, the signal-to-noise ratio of each dense layer in a format.
      policy: That format's preset, with the layers that are too noisy left in BF16.
    """

    findings: tuple[Finding, ...]
    waived: tuple[Finding, ...] = ()
    harmless: tuple[Finding, ...] = ()
    not_checked: tuple[str, ...] = ()
    errors: dict[str, float] = dataclasses.field(default_factory=dict)
    left_narrow: tuple[str, ...] = ()
    layer_decibels: dict[str, float] = dataclasses.field(default_factory=dict)
    policy: Policy | None = None

    def __str__(self) -> str:
        worst = sorted(self.errors.items(), key=lambda item: -item[1])
        noisiest = sorted(self.layer_decibels.items(), key=lambda item: item[1])
        sections = [
            *map(str, (*self.findings, *self.waived)),
            _listed(
                "Harmless with these inputs:",
                [f"{f.file}:{f.line}: {f.rule}" for f in self.harmless],
            ),
            _listed("Not checked:", list(self.not_checked), most=len(self.not_checked)),
            _listed("Measured against FP32:", [describe_error(*pair) for pair in worst]),
            self.policy
            and _listed(
                f"Signal to noise in {FORMATS[self.policy.matmul].title}:",
                [f"{db:5.1f} dB  {at}" for at, db in noisiest],
            ),
            self.policy and f"Suggested: {self._suggestion(self.policy)}",
            f"{len(self.findings)} finding(s)"
            + (f", {len(self.waived)} waived" * bool(self.waived)),
        ]
        return "\n\n".join(section for section in sections if section)

    def to_json(self) -> str:
        """A number that is not finite becomes null."""

        def finite(numbers: dict[str, float]) -> dict[str, float | None]:
            return {name: _finite(x) for name, x in numbers.items()}

        def listed(findings: tuple[Finding, ...]) -> list[dict[str, Any]]:
            return [
                dataclasses.asdict(f) | {"module": f.module, "error": _finite(f.error)}
                for f in findings
            ]

        fields = {
            "findings": listed(self.findings),
            "waived": listed(self.waived),
            "harmless": listed(self.harmless),
            "not_checked": self.not_checked,
            "errors": finite(self.errors),
            "layer_decibels": finite(self.layer_decibels),
            "policy": self.policy and {"preset": self.policy.matmul, "overrides": self._overrides},
        }
        return json.dumps(fields, indent=2)

    @property
    def _overrides(self) -> dict[str, str]:
        return dict.fromkeys(self.policy.overrides if self.policy else (), "bf16")

    def _suggestion(self, policy: Policy) -> str:
        overrides = f", overrides={json.dumps(self._overrides)}" if self._overrides else ""
        return f'Policy.named("{policy.matmul}"{overrides})'


def _finite(x: float | None) -> float | None:
    return x if x is not None and math.isfinite(x) else None


def describe_error(name: str, error: float) -> str:
    if not math.isfinite(error):
        return f"{name} is NaN or infinite, or should be zero and is not"
    return f"{name} is {f'{error:.0%}' if error >= 0.1 else f'{100 * error:.2g}%'} wrong"


def _listed(title: str, lines: list[str], most: int = _MOST_LISTED) -> str:
    rest = [f"and {len(lines) - most} more"] if len(lines) > most else []
    return "\n    ".join([title, *lines[:most], *rest]) if lines else ""
