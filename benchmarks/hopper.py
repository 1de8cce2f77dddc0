"""The H100 table: a Llama 3 8B layer's step, its GEMMs, the quantizer, and DeepSeek-V3's experts.

Each section has a process of its own, so a kernel that faults or hangs costs only that section.
"""

import argparse
import contextlib
import dataclasses
import functools
import itertools
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from timing import describe_machine

import jaxprec as jp
from jaxprec import models, train
from jaxprec.formats import bf16_hopper, te_grouped_gemm
from jaxprec.formats.fp8 import FP8
from jaxprec.formats.fp8_block import FP8_BLOCK
from jaxprec.formats.fp8_block.hopper import gemms, quantizer
from jaxprec.formats.fp8_block.hopper.backend import Mosaic
from jaxprec.formats.fp8_block.hopper.layout import BLOCK, row_blocks
from jaxprec.formats.fp8_block.hopper.tiles import Tiles
from jaxprec.hardware import te
from jaxprec.matmul.slabs import Slabs, count_slots, take
from jaxprec.plan.driverless import without_a_driver
from jaxprec.plan.targets import TARGETS

BF16 = jnp.bfloat16
SECTION_SECONDS = 900
# Rounding to E4M3 costs 3.7% of a Gaussian product's norm, and E5M2 for one operand 5.9%.
LARGEST_ERROR = 0.08


@dataclasses.dataclass(frozen=True)
class Sizes:
    tokens: int = 8192
    hidden: int = 4096
    inner: int = 14336
    heads: int = 32
    kv_heads: int = 8
    expert_hidden: int = 7168
    expert_inner: int = 2048
    # The experts on one GPU and the mean rows of each.
    loads: tuple[tuple[int, int], ...] = ((8, 4096), (32, 512))

    @property
    def weights(self) -> dict[str, tuple[int, int]]:
        hidden, inner = self.hidden, self.inner
        return {
            "qkv": (hidden, hidden + 2 * hidden // self.heads * self.kv_heads),
            "out": (hidden, hidden),
            "gate_up": (hidden, 2 * inner),
            "down": (inner, hidden),
        }


SMALL = Sizes(128, 128, 128, 2, 1, 128, 128, ((2, 64),))


@dataclasses.dataclass(frozen=True)
class Program:
    """`run(*make())`, of which only `run` is timed. `expected()` is its first rows in BF16."""

    run: Callable[..., Any]
    make: Callable[[], tuple]
    expected: Callable[[], jax.Array] | None = None


Rival = Program | Callable[[], Callable[[], object]]
"""A JAX program, or a function that sets up a call to PyTorch."""
Times = dict[str, list[float]]


@dataclasses.dataclass
class Bench:
    sizes: Sizes
    device: Any
    is_compile_only: bool
    failures: int = 0

    @property
    def interpret(self) -> bool:
        return self.device.platform == "cpu"

    def race(self, rivals: Mapping[str, Rival]) -> Times:
        """Seconds a call, in rounds taken in turn. A rival that fails says why, and is left out."""
        calls, times = {}, {}
        for name, rival in rivals.items():
            with self._reporting(name, is_ours=isinstance(rival, Program)):
                if call := self._prepare(rival):
                    calls[name] = call
                if self.is_compile_only and isinstance(rival, Program):
                    times[name] = []
        # Launches queue up, so the host's share is hidden.
        rounds, repeats = (2, 1) if self.interpret else (5, 10)
        for _, (name, call) in itertools.product(range(rounds), calls.items()):
            start = time.perf_counter()
            for _ in range(repeats):
                result = call()
            _wait_for(result)
            times.setdefault(name, []).append((time.perf_counter() - start) / repeats)
        return times

    def _prepare(self, rival: Rival) -> Callable[[], object] | None:
        if not isinstance(rival, Program):
            call = None if self.is_compile_only else rival()
            _wait_for(call and call())
            return call
        if self.is_compile_only:
            mesh = jax.sharding.Mesh([self.device], ("device",))
            sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
            shapes = jax.tree.map(
                lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
                jax.eval_shape(rival.make),
            )
            jax.jit(rival.run).trace(*shapes).lower(lowering_platforms=("cuda",)).compile()
            return None
        call = functools.partial(jax.jit(rival.run), *rival.make())
        result = jax.block_until_ready(call())
        wanted = rival.expected() if rival.expected else None
        if rival.expected and not (error := _error(result[: len(wanted)], wanted)) < LARGEST_ERROR:
            raise ValueError(f"its result is {error:.1%} from BF16's")
        return call

    @contextlib.contextmanager
    def _reporting(self, name: str, *, is_ours: bool) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failures += is_ours
            reason = " ".join(str(error).split())[:300]
            _once(f"{name} failed: {type(error).__name__}: {reason}")

    def require_kernels(self) -> None:
        if obstacle := Mosaic(interpret=self.interpret).obstacle(self.device):
            raise RuntimeError(obstacle)


@functools.cache
def _once(message: str) -> None:
    print(message, file=sys.stderr)


def _wait_for(result: Any) -> None:
    if getattr(result, "is_cuda", False):
        sys.modules["torch"].cuda.synchronize()
    else:
        jax.block_until_ready(result)


@jax.jit
def _error(actual: jax.Array, expected: jax.Array) -> jax.Array:
    actual, expected = actual.astype(jnp.float32), expected.astype(jnp.float32)
    return jnp.sqrt(jnp.square(actual - expected).sum() / jnp.square(expected).sum())


def normal(seed: int, *shape: int) -> jax.Array:
    return jax.random.normal(jax.random.key(seed), shape, BF16)


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(title: str, *cells: str) -> None:
    print(f"\n{title}\n")
    row(*cells)
    print("|---" * len(cells) + "|")


def figure(times: Times, name: str, of_seconds: Callable[[float], float]) -> str:
    if name not in times:
        return "-"
    return f"{of_seconds(statistics.median(times[name])):.4g}" if times[name] else "compiled"


def speed(times: Times, name: str, over: str) -> str:
    """The median of the round-by-round ratio."""
    if not times.get(name) or not times.get(over):
        return "-"
    return f"{statistics.median(np.divide(times[over], times[name])):.2f}"


def teraflops(times: Times, name: str, m: int, n: int, k: int) -> str:
    return figure(times, name, lambda seconds: 2e-12 * m * n * k / seconds)


def layer_step(bench: Bench, preset: str) -> Program:
    """Forward and backward from BF16 weights, which are quantized in every step."""
    sizes, policy = bench.sizes, jp.Policy.named(preset)
    config = models.LlamaConfig(
        hidden_size=sizes.hidden,
        intermediate_size=sizes.inner,
        num_layers=1,
        num_heads=sizes.heads,
        num_kv_heads=sizes.kv_heads,
        scan_layers=False,
    )

    def build() -> nnx.Module:
        return models.Llama(config, policy=policy, rngs=nnx.Rngs(0)).layers

    def make() -> tuple:
        weights = jax.tree.map(lambda w: w.astype(BF16), nnx.state(build()))
        return weights, *(normal(seed, 1, sizes.tokens, sizes.hidden) for seed in (0, 1))

    def run(weights: Any, x: jax.Array, dy: jax.Array) -> Any:
        graph = nnx.graphdef(nnx.eval_shape(build))
        rope = jp.rope_table(jnp.arange(sizes.tokens)[None], config.head_width, 5e5)
        # cuDNN's attention compiles only with a driver.
        attention = "tiled" if bench.is_compile_only else "auto"
        with contextlib.ExitStack() as stack:
            stack.enter_context(jp.use_kernels(attention=attention, device=bench.device))
            for form, native in [(FP8, "xla"), (FP8_BLOCK, "mosaic")]:
                if form.name == preset:
                    backend = "portable" if bench.interpret else native
                    stack.enter_context(form.use_backend(backend, device=bench.device))
            y, pullback = jax.vjp(lambda w, x: nnx.merge(graph, w)(x, rope, None), weights, x)
            return y, pullback(dy)

    return Program(run, make)


def layer(bench: Bench) -> None:
    targets = {"bf16": "", "fp8": "1.3", "fp8-block": "1.2"}
    times = bench.race({preset: layer_step(bench, preset) for preset in targets})
    title = f"A Llama layer, forward and backward, on {bench.sizes.tokens} tokens"
    header(title, "Preset", "ms", "Speed over bf16", "Target")
    for preset, target in targets.items():
        row(preset, figure(times, preset, lambda s: 1e3 * s), speed(times, preset, "bf16"), target)


def passes(tokens: int, k: int, n: int) -> dict[str, tuple[int, int, int]]:
    """Each as [m, k] by [n, k], with its m, n and k."""
    return {"y": (tokens, n, k), "dx": (tokens, k, n), "dw": (k, n, tokens)}


def operands(m: int, n: int, k: int) -> tuple[jax.Array, jax.Array]:
    return normal(0, m, k), normal(1, n, k)


def bf16_product(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.einsum("mk,nk->mn", a, b)


def tensor_gemm(bench: Bench, kind: str, shape: tuple[int, int, int]) -> Program:
    backend = FP8.backends["portable" if bench.interpret else "xla"]
    roles = {"y": ("x", "w"), "dx": ("dy", "w"), "dw": ("x", "dy")}[kind]

    def make() -> tuple:
        pairs = zip(operands(*shape), roles, strict=True)
        return tuple(backend.quantize(x, role, stored=True)[0] for x, role in pairs)

    run = functools.partial(backend.gemm, contract=(1, 1), dtype=BF16)
    return Program(run, make, lambda: bf16_product(*operands(*shape)))


def block_gemm(bench: Bench, kind: str, shape: tuple[int, int, int], **options: Any) -> Program:
    options |= {"dtype": BF16, "interpret": bench.interpret}

    def make() -> tuple:
        bench.require_kernels()
        a, b = operands(*shape)
        quantize = functools.partial(quantizer.quantize, columns=False, interpret=bench.interpret)
        if kind == "dw":
            return quantize([a])[0], quantize([b])[0]
        w = FP8_BLOCK.quantize(b, role="w")
        return quantize([a])[0], w.data, w.scale

    run = functools.partial(gemms.gemm_dw if kind == "dw" else gemms.gemm, **options)
    return Program(run, make, lambda: bf16_product(*operands(*shape)))


def scaled_mm(bench: Bench, kind: str, shape: tuple[int, int, int], blockwise: bool) -> Callable:
    import torch

    (m, n, k), device = shape, "cpu" if bench.interpret else "cuda"
    wide_range = None if blockwise else {"dx": 0, "dw": 1}.get(kind)
    dtypes = [torch.float8_e5m2 if i == wide_range else torch.float8_e4m3fn for i in range(2)]
    # Full-range bytes, as ours are: the chip's clock depends on how many bits toggle.
    a, b = (
        (64 * torch.randn(rows, k, device=device)).clamp(-448, 448).to(dtype)
        for rows, dtype in zip((m, n), dtypes, strict=True)
    )
    ones = functools.partial(torch.ones, device=device)
    scales = ones(()), ones(())
    if blockwise:
        b_scale = ones(k // BLOCK, n) if kind == "dw" else ones(n // BLOCK, k // BLOCK).t()
        scales = ones(k // BLOCK, m).t(), b_scale
    return lambda: torch._scaled_mm(a, b.t(), *scales, out_dtype=torch.bfloat16)


def dense(bench: Bench) -> None:
    names = "bf16", "fp8", "PyTorch fp8", "fp8-block", "PyTorch fp8-block"
    title = "Its GEMMs beside PyTorch's _scaled_mm, in TFLOP/s, from quantized K-major operands"
    header(title, "GEMM", "m x n x k", *names, "fp8 over PyTorch", "fp8-block over PyTorch")
    for weight, widths in bench.sizes.weights.items():
        for kind, shape in passes(bench.sizes.tokens, *widths).items():
            rivals = [
                Program(bf16_product, functools.partial(operands, *shape)),
                tensor_gemm(bench, kind, shape),
                functools.partial(scaled_mm, bench, kind, shape, blockwise=False),
                block_gemm(bench, kind, shape),
                functools.partial(scaled_mm, bench, kind, shape, blockwise=True),
            ]
            times = bench.race(dict(zip(names, rivals, strict=True)))
            row(
                f"{weight} {kind}",
                " x ".join(map(str, shape)),
                *(teraflops(times, name, *shape) for name in names),
                *(speed(times, name, f"PyTorch {name}") for name in ("fp8", "fp8-block")),
            )


def quantizing(bench: Bench) -> None:
    shape = bench.sizes.tokens, bench.sizes.inner

    def values() -> tuple:
        return (normal(0, *shape),)

    def for_kernel() -> tuple:
        bench.require_kernels()
        return ([normal(0, *shape)],)

    def for_groups() -> tuple:
        return *for_kernel(), row_blocks(uneven_ends(8, shape[0]), shape[0])

    ours = functools.partial(quantizer.quantize, interpret=bench.interpret)
    weight = functools.partial(FP8_BLOCK.quantize, role="w")
    # With the fewest bytes that each must move for an element.
    rivals = {
        "BF16 negation, the ceiling": (Program(jnp.negative, values), 4),
        "Both directions": (Program(ours, for_kernel), 4),
        "Along rows only": (Program(functools.partial(ours, columns=False), for_kernel), 3),
        "Both directions, in 8 groups": (Program(ours, for_groups), 4),
        "A weight (XLA)": (Program(weight, values), 3),
        "Its transpose for y (XLA)": (Program(jnp.transpose, lambda: (weight(*values()).data,)), 2),
    }
    times = bench.race({name: program for name, (program, _) in rivals.items()})
    header(f"Quantizing {shape[0]} x {shape[1]}", "Pass", "GB/s")
    for name, (_, size) in rivals.items():
        row(name, figure(times, name, lambda s, size=size: 1e-9 * size * np.prod(shape) / s))


def uneven_ends(groups: int, rows: int) -> np.ndarray:
    """Loads within about 30% of the mean, as a balanced router gives."""
    shares = np.cumsum(np.random.default_rng(0).uniform(0.7, 1.3, groups))
    return np.round(shares / shares[-1] * rows).astype(np.int32)


def grouped_gemm(
    bench: Bench, kind: str, groups: int, shape: tuple[int, int, int], **options: Any
) -> Program:
    m, n, k = shape
    rows = k if kind == "dw" else m
    ends = uneven_ends(groups, rows)
    spans = [slice(*span) for span in itertools.pairwise([0, *ends])]
    options |= {"rows": rows, "dtype": BF16, "interpret": bench.interpret}

    def values() -> tuple[jax.Array, jax.Array]:
        if kind == "dw":
            return normal(0, rows, m), normal(1, rows, n)
        return normal(0, rows, k), normal(1, groups, n, k)

    def make() -> tuple:
        bench.require_kernels()
        (a, b), blocks = values(), row_blocks(jnp.asarray(ends), rows)
        quantize = functools.partial(quantizer.quantize, blocks=blocks, interpret=bench.interpret)
        if kind == "dw":
            return quantize([a])[1], quantize([b])[1], blocks
        w = FP8_BLOCK.quantize(b, role="w")
        return quantize([a])[0], w.data, w.scale, blocks

    @jax.jit
    def expected(a: jax.Array, b: jax.Array) -> jax.Array:
        if kind == "dw":
            return jnp.stack([a[span].T @ b[span] for span in spans])
        return jnp.concatenate([a[span] @ w.T for span, w in zip(spans, b, strict=True)])

    run = gemms.grouped_gemm_dw if kind == "dw" else gemms.grouped_gemm
    return Program(functools.partial(run, **options), make, lambda: expected(*values()))


def slab_gemm(
    bench: Bench, kind: str, groups: int, shape: tuple[int, int, int], gemm: Callable
) -> Program:
    """In BF16, of rows that lie in slabs. It is checked on the first group, or on every dw."""
    m, n, k = shape
    rows, contract = k if kind == "dw" else m, {"y": (1, 0), "dx": (1, 1), "dw": (0, 0)}[kind]
    ends = uneven_ends(groups, rows)
    spans = [slice(*span) for span in itertools.pairwise([0, *ends])]

    def values() -> tuple[jax.Array, jax.Array]:
        if kind == "dw":
            return normal(0, rows, m), normal(1, rows, n)
        return normal(0, rows, k), normal(1, groups, *((k, n) if kind == "y" else (n, k)))

    def make() -> tuple:
        slabs = Slabs(
            jnp.asarray(np.diff(ends, prepend=0), "int32"), count_slots(rows, groups), rows
        )
        (a, b), source = values(), slabs.row_of_slot()
        return take(a, source), take(b, source) if kind == "dw" else b, slabs

    def expected() -> jax.Array:
        a, b = values()
        if kind == "dw":
            return jnp.stack([a[span].T @ b[span] for span in spans])
        return a[spans[0]] @ (b[0] if kind == "y" else b[0].T)

    return Program(functools.partial(gemm, contract=contract, dtype=BF16), make, expected)


def experts(bench: Bench) -> None:
    hidden, inner = bench.sizes.expert_hidden, bench.sizes.expert_inner
    title = "DeepSeek-V3's experts in TFLOP/s, beside one dense GEMM of as many FLOPs"
    in_bf16 = {
        "grouped bf16": functools.partial(bf16_hopper.grouped_gemm, interpret=bench.interpret)
    }
    if not (bench.interpret or te.missing()):
        in_bf16["Transformer Engine's"] = te_grouped_gemm.grouped_gemm
    names = "dense bf16", "grouped fp8-block", *in_bf16
    header(title, "GEMM", "Experts x mean rows", *names, "fp8-block over dense bf16")
    weights = {"gate_up": (hidden, 2 * inner), "down": (inner, hidden)}
    for (groups, mean), (weight, widths) in itertools.product(bench.sizes.loads, weights.items()):
        for kind, shape in passes(groups * mean, *widths).items():
            rivals = [
                Program(bf16_product, functools.partial(operands, *shape)),
                grouped_gemm(bench, kind, groups, shape),
                *(slab_gemm(bench, kind, groups, shape, gemm) for gemm in in_bf16.values()),
            ]
            times = bench.race(dict(zip(names, rivals, strict=True)))
            rates = (teraflops(times, name, *shape) for name in names)
            row(f"{weight} {kind}", f"{groups} x {mean}", *rates, speed(times, *names[1::-1]))


def sweep(bench: Bench) -> None:
    sizes, (groups, mean) = bench.sizes, bench.sizes.loads[0]
    layer = passes(sizes.tokens, *sizes.weights["down"])
    expert = passes(groups * mean, sizes.expert_hidden, 2 * sizes.expert_inner)
    columns = list(itertools.product([False, True], ["y", "dw"]))
    names = [f"{'grouped ' * is_grouped}{kind}" for is_grouped, kind in columns]
    header("Tile parameters, in TFLOP/s", "Columns", "Stages", "Pair", "Band", *names)
    rings = [(256, 3), (256, 4), (128, 4), (128, 6)]
    candidates = [Tiles(*ring, pair) for ring in rings for pair in ("rows", "columns", None)]
    candidates += [Tiles(pair=pair, band=band) for pair in ("rows", "columns") for band in (8, 32)]
    for tiles in candidates[:: 8 if bench.interpret else 1]:
        rates = []
        for name, (is_grouped, kind) in zip(names, columns, strict=True):
            shape, is_ragged = (expert if is_grouped else layer)[kind], name == "grouped y"
            if is_ragged and (tiles.pair == "rows" or (tiles.columns, tiles.stages) in rings[1::2]):
                # Groups share no weight, and a ragged edge's slot leaves no room for these rings.
                rates.append("")
                continue
            if is_grouped:
                program = grouped_gemm(bench, kind, groups, shape, tiles=tiles)
            else:
                program = block_gemm(bench, kind, shape, tiles=tiles)
            rates.append(teraflops(bench.race({name: program}), name, *shape))
        row(*dataclasses.astuple(tiles), *rates)
    header("The BF16 grouped GEMM's, in TFLOP/s", "Columns", "Stages", "Band", *expert)
    for ring, band in list(itertools.product(rings, (8, 16, 32)))[:: 12 if bench.interpret else 1]:
        options = {"tiles": bf16_hopper.Tiles(*ring, band), "interpret": bench.interpret}
        gemm = functools.partial(bf16_hopper.grouped_gemm, **options)
        times = bench.race({k: slab_gemm(bench, k, groups, s, gemm) for k, s in expert.items()})
        row(*ring, band, *(teraflops(times, kind, *shape) for kind, shape in expert.items()))


SECTIONS = {section.__name__: section for section in (layer, dense, quantizing, experts, sweep)}


def run_section(name: str, options: argparse.Namespace) -> int:
    device = TARGETS["h100"].devices(1)[0] if options.compile else jax.devices()[0]
    if device.platform == "cpu" and not options.small:
        raise SystemExit("There is no GPU. Use --small to run on CPU, or --compile.")
    bench = Bench(SMALL if options.small else Sizes(), device, options.compile)
    if name in ("layer", "sweep"):
        print(f"Compiled only, for {device.device_kind}" if options.compile else describe_machine())
        if options.small:
            print("These sizes only check the script. Their figures say nothing of speed.")
    mesh = train.make_mesh(devices=[device])
    with without_a_driver(mesh) if options.compile else contextlib.nullcontext():
        SECTIONS[name](bench)
    return min(bench.failures, 1)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweep", action="store_true", help="try tile parameters instead")
    parser.add_argument("--small", action="store_true", help="tiny sizes, which run on CPU")
    parser.add_argument("--compile", action="store_true", help="only compile, for an H100")
    parser.add_argument("--section", choices=SECTIONS, help="only this one, in this process")
    options = parser.parse_args()
    # PyTorch shares the GPU. JAX reads this when it starts its devices.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if options.section:
        return run_section(options.section, options)
    failed = []
    for name in ["sweep"] if options.sweep else list(SECTIONS)[:-1]:
        command = [sys.executable, __file__, *sys.argv[1:], f"--section={name}"]
        try:
            subprocess.run(command, check=True, timeout=SECTION_SECONDS)
        except subprocess.SubprocessError as error:
            hung = isinstance(error, subprocess.TimeoutExpired)
            failed.append(f"{name} (stopped after {SECTION_SECONDS} s)" if hung else name)
    if failed:
        print(f"\nSections with a failure: {', '.join(failed)}", file=sys.stderr)
    return min(len(failed), 1)


if __name__ == "__main__":
    sys.exit(main())
