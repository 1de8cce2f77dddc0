"""`jaxprec doctor`."""

import collections
import contextlib
import dataclasses
import functools
import importlib.metadata
import json
import platform
from pathlib import Path
from typing import Any

import click

from jaxprec import __version__
from jaxprec.checks.outcome import Outcome
from jaxprec.errors import JaxprecError

_PACKAGES = (
    *("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "jax-cuda13-plugin"),
    *("transformer-engine", "nvidia-cublas", "nvidia-cudnn-cu13", "nvidia-nccl-cu13", "e3nn-jax"),
)


@click.command()
@click.option(
    "--full",
    is_flag=True,
    help="Check every kernel, train each model, save and restore, and time formats and kernels.",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, for a bug report.")
def doctor(full: bool, as_json: bool) -> None:
    """Show the versions, the devices and the kernels that would be used, and test those."""
    from jaxprec.checks.isolation import run_suite

    versions = {"jaxprec": __version__, "python": platform.python_version()}
    versions |= {package: _version(package) for package in _PACKAGES}
    facts: dict[str, Any] = {"devices": [], "kernels": {}}
    outcomes: list[Outcome] = []
    show = (lambda _: None) if as_json else click.echo
    show("\n".join(["Versions", *(f"  {name:<20}{text}" for name, text in versions.items())]))
    with contextlib.closing(run_suite(functools.partial(_examine, full=full))) as found:
        for item in found:
            if isinstance(item, Outcome):
                outcomes.append(item)
                verdict = "FAILED" if item.status == "failed" else item.status
                show(f"  {verdict:<9}{item.name}: {item.detail}")
            else:
                show(_text(facts := item))
    counts = collections.Counter(outcome.status for outcome in outcomes)
    if as_json:
        checks = [dataclasses.asdict(outcome) for outcome in outcomes]
        report = {"ok": not counts["failed"], "versions": versions, **facts, "checks": checks}
        click.echo(json.dumps(report, indent=2))
        raise SystemExit(1 if counts["failed"] else 0)
    show(", ".join(f"{counts[status]} {status}" for status in ("passed", "failed", "skipped")))
    if failed := [outcome.name for outcome in outcomes if outcome.status == "failed"]:
        raise JaxprecError(
            f"These failed: {', '.join(failed)}. Please report the output of "
            "`jaxprec doctor --full --json`."
        )


def _examine(scratch: Path, *, full: bool) -> Any:
    # Imported where the checks run, so that this process holds no device.
    from jaxprec.doctor.examine import examine

    return examine(scratch, full=full)


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _text(facts: dict[str, Any]) -> str:
    lines = [f"Devices: {found['count']} x {found['kind']}" for found in facts["devices"]]
    for title, states in facts["kernels"].items():
        lines += [f"Kernels for {title}", *(f"  {name:<10}{x}" for name, x in states.items())]
    return "\n".join([*lines, "Checks"])
