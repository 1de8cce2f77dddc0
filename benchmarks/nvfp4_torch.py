"""`text-tiny` in NVFP4 by other code: transformers' Llama, PyTorch's AdamW and a plain quantizer.

python benchmarks/nvfp4_torch.py [SEEDS [RUN]...]

Only the first weights, the batches and the schedule are jaxprec's. So a gap that shows here too
is the format's. A run is `fp32`, `nvfp4`, or `forward`, whose gradients are not quantized.
"""

import sys
import tempfile

import numpy as np
import scipy.linalg
import torch
import transformers

from jaxprec import models
from jaxprec.recipe.build import Experiment
from jaxprec.recipe.load import load_recipe
from jaxprec.train import make_mesh

SIGNS = np.array([int(f"{sign}1") for sign in "+++-+------+-+--"])
ROTATION = torch.tensor(SIGNS[:, None] * scipy.linalg.hadamard(16) / 4).float()


def quantized(x: torch.Tensor, lines: int = 1, stochastic: bool = False) -> torch.Tensor:
    """In blocks of `lines` x 16."""
    blocks = x.reshape(len(x) // lines, lines, -1, 16)
    size = blocks.abs()
    maxima = size.amax((1, 3), keepdim=True)
    unit = maxima.max() / (448 * 6)
    scale = (maxima / (6 * unit)).clamp(max=448).to(torch.float8_e4m3fn).float() * unit
    size = (size / scale.clamp(min=1e-38)).clamp_(max=6)
    spacing = (size / 2).floor_().clamp_(0.5, 2)
    size /= spacing
    size = size.add_(torch.rand_like(size)).floor_() if stochastic else size.round_()
    return size.mul_(spacing).mul_(scale).copysign_(blocks).reshape(x.shape)


def rotated(x: torch.Tensor) -> torch.Tensor:
    """Transposed, so that the tokens are last."""
    return (x.T.reshape(-1, 16) @ ROTATION).reshape(x.T.shape)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(context, x, w, both_passes):
        context.operands = x, (w := quantized(w, lines=16)), both_passes
        return quantized(x) @ w.T

    @staticmethod
    def backward(context, dy):
        x, w, both_passes = context.operands
        if not both_passes:
            return dy @ w, dy.T @ x, None
        dw = quantized(rotated(dy), stochastic=True) @ quantized(rotated(x)).T
        return quantized(dy, stochastic=True) @ w, dw, None


def in_nvfp4(layer: torch.nn.Linear, both_passes: bool) -> None:
    def forward(x):
        return Product.apply(x.flatten(0, 1), layer.weight, both_passes).unflatten(0, x.shape[:2])

    layer.forward = forward


def losses(model: torch.nn.Module, batch: dict) -> torch.Tensor:
    """Of each token that has a label. The text is one document, so a row needs no mask."""
    ids, labels = (torch.tensor(batch[name]).long() for name in ("input_ids", "labels"))
    logits = model(input_ids=ids, use_cache=False).logits
    return torch.nn.functional.cross_entropy(
        logits[labels >= 0], labels[labels >= 0], reduction="none"
    )


def held_out_loss(run: str, seed: int) -> float:
    recipe = load_recipe("text-tiny", ["precision.preset=fp32", f"seed={seed}"])
    data = Experiment(recipe).open_data(make_mesh())
    experiment, options = Experiment(recipe).fitted_to(data), recipe.optimizer
    with tempfile.TemporaryDirectory() as folder:
        models.save_pretrained(experiment.build_model(), folder)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    matrices = [x for x in model.model.layers.modules() if isinstance(x, torch.nn.Linear)]
    for layer in matrices if run != "fp32" else ():
        in_nvfp4(layer, both_passes={"nvfp4": True, "forward": False}[run])
    decayed = dict.fromkeys(layer.weight for layer in (*matrices, model.lm_head))
    groups = [
        {"params": list(decayed), "weight_decay": options.weight_decay},
        {"params": [x for x in model.parameters() if x not in decayed], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, 1, (options.b1, options.b2), options.eps, fused=True)
    rates = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: float(experiment.schedule(n)))
    torch.manual_seed(seed)
    for step in range(recipe.train.steps):
        losses(model, data.train_batch(step)).mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), options.clip_norm)
        optimizer.step()
        optimizer.zero_grad()
        rates.step()
    with torch.no_grad():
        return torch.cat([losses(model, batch) for batch in data.eval_batches(None)]).mean().item()


def main(seeds: str = "0,1,2,3", *runs: str) -> None:
    transformers.logging.disable_progress_bar()
    for seed in map(int, seeds.split(",")):
        for run in runs or ("fp32", "nvfp4", "forward"):
            print(f"seed {seed}, {run}: {held_out_loss(run, seed):.4f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
