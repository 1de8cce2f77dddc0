"""Mamba-2's scan on an H100 at Nemotron 3 Ultra's sizes: our kernels, their twin and PyTorch."""

import argparse
import contextlib
import dataclasses
import functools
import itertools
import os
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from hopper import Bench, Program, Rival, Sizes, Times, figure, header, normal, row, speed
from timing import describe_machine

from jaxprec import train
from jaxprec.ops import hopper_scan
from jaxprec.ops.chunked_scan import chunked_scan
from jaxprec.ops.hopper_scan.tiles import Tiles
from jaxprec.plan.driverless import without_a_driver
from jaxprec.plan.targets import TARGETS

# Tokens, heads and groups.
ULTRA, SMALL = (8192, 256, 8), (128, 2, 1)
WIDTH, STATE, CHUNK = 64, 128, 128
# Each side rounds to BF16 two or three times, which costs it about 0.25%.
LARGEST_ERROR = 0.02
RESULTS = "y", "dx", "d dt", "dA", "dB", "dC", "dD"


def operands(tokens: int, heads: int, groups: int) -> tuple[Any, ...]:
    """dy, x, dt, A, B, C and D. The decays are those of a new model."""
    rng = np.random.default_rng(0)
    dt = np.exp(rng.uniform(np.log(1e-3), np.log(0.1), (1, tokens, heads)))
    dt, a, skip = (v.astype(np.float32) for v in (dt, -rng.uniform(1, 16, heads), np.ones(heads)))
    dy, x = (normal(seed, 1, tokens, heads, WIDTH) for seed in (0, 1))
    b, c = (normal(seed, 1, tokens, groups, STATE) for seed in (2, 3))
    return jax.device_put((dy, x, dt, a, b, c, skip))


def in_jax(scan: Callable, shape: tuple[int, ...], *, backward: bool) -> Program:
    def run(segments: jax.Array, dy: jax.Array, *floats: jax.Array) -> Any:
        if not backward:
            return scan(*floats, segments)
        y, pullback = jax.vjp(lambda *floats: scan(*floats, segments), *floats)
        return y, *pullback(dy)

    return Program(run, lambda: (jnp.ones((1, shape[0]), jnp.int32), *operands(*shape)))


def plain_pytorch(x: Any, dt: Any, a: Any, b: Any, c: Any, skip: Any) -> Any:
    """Chunks by `einsum`, with BF16 operands and FP32 decays. One row of one document."""
    import torch

    chunks, groups, narrow = x.shape[1] // CHUNK, b.shape[2], x.dtype
    u = (x * dt[..., None]).reshape(chunks, CHUNK, groups, -1, WIDTH)
    b, c = (v.reshape(chunks, CHUNK, groups, STATE) for v in (b, c))
    sums = (dt * a).reshape(chunks, CHUNK, groups, -1).cumsum(1)
    by_head, sums = sums.permute(0, 2, 3, 1), sums[..., None]
    is_later = torch.ones(CHUNK, CHUNK, dtype=torch.bool, device=x.device).triu(1)
    decays = (by_head[..., None] - by_head[..., None, :]).masked_fill(is_later, -torch.inf).exp()
    weights = torch.einsum("clgn,csgn->cgls", c, b)[:, :, None] * decays
    y = torch.einsum("cghls,csghp->clghp", weights.to(narrow), u.to(narrow))
    written = torch.einsum("csghp,csgn->cghpn", (u * (sums[:, -1:] - sums).exp()).to(narrow), b)
    states = [torch.zeros_like(written[0], dtype=torch.float32)]
    for kept, new in zip(sums[:-1, -1, ..., None].exp(), written[:-1], strict=True):
        states.append(kept * states[-1] + new)
    y = y + sums.exp() * torch.einsum("cghpn,clgn->clghp", torch.stack(states).to(narrow), c)
    return (y.reshape(x.shape) + skip[:, None] * x).to(narrow)


def mamba_ssm(x: Any, dt: Any, a: Any, b: Any, c: Any, skip: Any) -> Any:
    """The authors' Triton kernels."""
    from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

    return mamba_chunk_scan_combined(x, dt, a, b, c, CHUNK, D=skip)


def in_pytorch(bench: Bench, scan: Callable, shape: tuple[int, ...], *, backward: bool) -> Callable:
    import torch

    device = "cpu" if bench.interpret else "cuda"
    dy, *floats = (
        torch.tensor(np.asarray(v, np.float32)).to(device, getattr(torch, v.dtype.name))
        for v in operands(*shape)
    )
    require_close(["y"], [scan(*floats).float().cpu().numpy()], twin_results(shape)[:1])
    if not backward:
        return lambda: scan(*floats)
    floats = [v.requires_grad_() for v in floats]
    return lambda: torch.autograd.grad(scan(*floats), floats, dy)[0]


twin = functools.partial(chunked_scan, chunk_size=CHUNK)


def results(scan: Callable, shape: tuple[int, ...]) -> Any:
    program = in_jax(scan, shape, backward=True)
    return jax.jit(program.run)(*program.make())


twin_results = functools.cache(functools.partial(results, twin))


def require_close(names: Any, actual: Any, expected: Any) -> None:
    for name, *pair in zip(names, actual, expected, strict=True):
        ours, theirs = (jnp.asarray(v, jnp.float32) for v in pair)
        error = jnp.linalg.norm((ours - theirs).ravel()) / jnp.linalg.norm(theirs.ravel())
        if not error < LARGEST_ERROR:
            raise ValueError(f"its {name} is {error:.1%} from the twin's")


@functools.cache
def check_kernels(shape: tuple[int, ...], tiles: Tiles, interpret: bool) -> None:
    scan = functools.partial(hopper_scan.scan, tiles=tiles, interpret=interpret)
    require_close(RESULTS, results(scan, shape), twin_results(shape))


def kernels(bench: Bench, shape: tuple[int, ...], tiles: Tiles, *, backward: bool) -> Program:
    """They are timed only if y and every gradient agree with the twin's."""
    scan = functools.partial(hopper_scan.scan, tiles=tiles, interpret=bench.interpret)
    program = in_jax(scan, shape, backward=backward)

    def make() -> tuple:
        if not bench.is_compile_only:
            check_kernels(shape, tiles, bench.interpret)
        return program.make()

    return Program(program.run, make)


def race(bench: Bench, shape: tuple[int, ...], candidates: list[Tiles], *, backward: bool) -> Times:
    rivals: dict[str, Rival] = {"Twin": in_jax(twin, shape, backward=backward)}
    for name, scan in [("PyTorch, plain", plain_pytorch), ("PyTorch, mamba_ssm", mamba_ssm)]:
        rivals[name] = functools.partial(in_pytorch, bench, scan, shape, backward=backward)
    for tiles in candidates:
        name = f"Kernels, Tiles{dataclasses.astuple(tiles)}"
        rivals[name] = kernels(bench, shape, tiles, backward=backward)
    return bench.race(rivals)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweep", action="store_true", help="also try other tile parameters")
    parser.add_argument("--small", action="store_true", help="tiny sizes, which run on CPU")
    parser.add_argument("--compile", action="store_true", help="only compile, for an H100")
    options = parser.parse_args()
    # PyTorch shares the GPU. JAX reads this when it starts its devices.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    device = TARGETS["h100"].devices(1)[0] if options.compile else jax.devices()[0]
    if device.platform == "cpu" and not options.small:
        raise SystemExit("There is no GPU. Use --small to run on CPU, or --compile.")
    bench, shape = Bench(Sizes(), device, options.compile), SMALL if options.small else ULTRA
    print(f"Compiled only, for {device.device_kind}" if options.compile else describe_machine())
    if options.small:
        print("These sizes only check the script. Their figures say nothing of speed.")

    others = [Tiles(2, 2, 3), Tiles(2, 3, 2), *(Tiles(1, stages) for stages in (2, 3, 4))]
    candidates = [Tiles(), *(others[-1:] if options.small else others) * options.sweep]
    mesh = train.make_mesh(devices=[device])
    with without_a_driver(mesh) if options.compile else contextlib.nullcontext():
        passes = [race(bench, shape, candidates, backward=backward) for backward in (False, True)]
    title = "Tokens: {}, heads: {}, groups: {}".format(*shape)
    header(title, "Scan", "Forward, ms", "Speed over twin", "Both passes, ms", "Speed over twin")
    for name in dict.fromkeys(itertools.chain(*passes)):
        cells = [(figure(t, name, lambda s: 1e3 * s), speed(t, name, "Twin")) for t in passes]
        row(name, *itertools.chain(*cells))
    return min(bench.failures, 1)


if __name__ == "__main__":
    sys.exit(main())
