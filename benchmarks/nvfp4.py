"""`text-tiny`'s held-out loss in NVFP4: whole, without each part of it, and with a wide last layer.

python benchmarks/nvfp4.py [FOLDER [SEEDS [RUN]...]]

SEEDS is a list such as 0,1. Finished runs are kept in FOLDER, and are not repeated.
"""

import dataclasses
import json
import sys
from pathlib import Path
from unittest import mock

import numpy as np
from timing import describe_machine

from jaxprec.formats.nvfp4 import NVFP4
from jaxprec.formats.nvfp4.portable import Portable
from jaxprec.hardware.allocator import keep_freed_memory
from jaxprec.matmul import Backend
from jaxprec.recipe.launch import run_recipe
from jaxprec.recipe.load import load_recipe


class Unrotated(Portable):
    def rotated(self, x):
        return x


class WeightsInLines(Portable):
    """Blocks of 16 along each GEMM's contraction, so that y and dx multiply different weights."""

    one_weight_layout = False
    quantize_weight = Backend.quantize_weight

    def quantize(self, x, role, **options):
        if role == "w":
            return Unrotated().quantize(x, "x", **options)
        return super().quantize(x, role, **options)


ABLATIONS = {
    "no-rotation": Unrotated(),
    "no-2d-blocks": WeightsInLines(),
    "no-stochastic-rounding": Portable(stochastic=False),
}
WIDER = {"last-layer-in-bf16": ["precision.preset=nvfp4", "precision.exempt_last_layers=1"]}


def held_out_loss(folder: Path, name: str, seed: int) -> float:
    run_dir = folder / f"{name}-{seed}"
    keys = [*WIDER.get(name, [f"precision.preset={name}"]), f"seed={seed}", f"run_dir={run_dir}"]
    # The check before the first step would find that an ablation breaks NVFP4's rule.
    with mock.patch("jaxprec.train.trainer.check_calls", return_value=[]):
        run_recipe(load_recipe("text-tiny", keys))
    return json.loads((run_dir / "metrics.jsonl").read_text().splitlines()[-1])["eval_loss"]


def main(folder: str = "runs/nvfp4", seeds: str = "0,1", *runs: str) -> None:
    for name, backend in ABLATIONS.items():
        dataclasses.replace(NVFP4, name=name, backends={backend.name: backend}).register()
    losses = {
        name: np.array([held_out_loss(Path(folder), name, int(x)) for x in seeds.split(",")])
        for name in dict.fromkeys(["bf16", *(runs or ["nvfp4", *ABLATIONS, *WIDER])])
    }
    print(f"{describe_machine()}\n| Run | Seeds {seeds} | Over bf16 |\n|---|---|---|")
    for name, own in losses.items():
        gaps = ", ".join(f"{gap:+.2%}" for gap in own / losses["bf16"] - 1)
        print(f"| {name} | {', '.join(f'{x:.4f}' for x in own)} | {gaps} |")


if __name__ == "__main__":
    keep_freed_memory()
    main(*sys.argv[1:])
