"""`jaxprec plan`."""

import dataclasses
import json
import os
from typing import Any

import click

_VERDICTS = {
    True: "It fits in",
    False: "It does NOT fit in",
    None: "No verdict without the GPU compiler. The limit is",
}


@click.command()
@click.argument("recipe")
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def plan(recipe: str, overrides: tuple[str, ...], as_json: bool) -> None:
    """Compile RECIPE's step for its `hardware`, with no GPU, and report what it needs."""
    # The GPU compiler would print a warning for each kernel. Importing JAX sets a default too.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    from jaxprec.hardware.startup import has_cuda_plugin
    from jaxprec.plan.estimate import count_devices_for, make_plan
    from jaxprec.plan.targets import TARGETS
    from jaxprec.recipe.devices import use_cpu_devices
    from jaxprec.recipe.load import load_recipe

    loaded = load_recipe(recipe, overrides)
    target, for_gpu = TARGETS[loaded.hardware], has_cuda_plugin()
    use_cpu_devices(None if for_gpu else count_devices_for(loaded, target))
    result = make_plan(loaded, target, for_gpu=for_gpu)
    click.echo(json.dumps(dataclasses.asdict(result), indent=2) if as_json else _text(result))


def _text(plan: Any) -> str:
    def row(label: str, size: float) -> str:
        scale, unit = (1e9, "GB") if size >= 1e8 else (1e6, "MB")
        return f"  {label:<28}{size / scale:10.2f} {unit}"

    memory, seconds = plan.memory, plan.step_seconds_at_least
    axes = " ".join(f"{axis}={size}" for axis, size in plan.mesh.items() if size > 1)
    verdict, host_verdict = _VERDICTS[plan.fits], _VERDICTS[plan.fits_host]
    saved = plan.checkpoint
    manner = "beside training" if saved["in_background"] else "in batches while training waits,"
    lines = [
        f"{plan.parameters:,} parameters on {plan.devices} x {plan.hardware} {axes}",
        ". ".join([f"Compiled only, by {plan.compiler}", *plan.caveats]),
        "Memory on each device",
        *(row(kind, memory[kind]) for kind in ("parameters", "optimizer", "temporaries")),
        row("  of which gradients", memory["gradients"]),
        row("  and the weights' copies", memory["working_copy"]),
        row("peak", plan.peak_bytes_per_device),
        f"{verdict} 90% of {plan.device_bytes / 1e9:.0f} GB",
        "Host memory for each device",
        *([row("offloaded activations", host)] if (host := plan.host_bytes_per_device) else []),
        row("a checkpoint in flight", saved["host_bytes_per_device"]),
        row("peak, for all on a host", plan.peak_bytes_per_host),
        f"{host_verdict} 90% of the host's {plan.host_bytes / 1e9:.0f} GB, with a pinned pool of "
        f"{plan.pinned_pool_bytes >> 30} GiB for each device",
        f"A checkpoint, written {manner} in {saved['seconds_allowed']:,} s at most",
        row("in all", saved["bytes"]),
        row("from each device", saved["bytes_per_device"]),
        "Sent by each device in a step",
        *([row(axes, size) for axes, size in plan.wire_bytes.items()] or ["  nothing"]),
        f"{plan.model_flops_per_step:.3g} model FLOPs a step",
    ]
    if seconds:  # FLOPs are counted only in jaxprec's layers.
        lines.append(
            f"Estimate: a step takes {seconds:.3g} s at least, so a device does "
            f"{plan.tokens_per_step / plan.devices / seconds:,.0f} tokens a second at most"
        )
    return "\n".join([*lines, *plan.remarks])
