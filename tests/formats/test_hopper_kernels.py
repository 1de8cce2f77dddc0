"""The Hopper kernels in the interpreter, with race detection on, against NumPy."""

import itertools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxprec.errors import InputError
from jaxprec.formats.fp8_block.hopper import gemms, pipeline
from jaxprec.formats.fp8_block.hopper.layout import Blocks, row_blocks
from jaxprec.formats.fp8_block.hopper.quantizer import quantize
from jaxprec.formats.fp8_block.hopper.tiles import Tiles
from jaxprec.programs import mosaic
from support import BF16, F32, GOLDEN, f64, raw_bytes

pytestmark = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="needs jax 0.11.2")

E4M3 = jnp.float8_e4m3fn
slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
UNFENCED = """
import jax, jax.numpy as jnp
from jaxprec.formats.fp8_block.hopper import quantizer
quantizer.plgpu.commit_smem = lambda: None
jax.block_until_ready(quantizer.quantize([jnp.ones((128, 128), jnp.bfloat16)], interpret=True))
"""


@pytest.fixture(autouse=True)
def _no_race(capsys):
    yield
    # jax 0.12 raises an error, but 0.11 only prints it.
    assert "RACE DETECTED" not in capsys.readouterr().out


def wide_range(seed, shape):
    """Neighbouring blocks get different scales, along either axis."""
    rng = np.random.default_rng(seed)
    sizes = np.exp2(rng.integers(-20, 20, (shape[0], 1)) + rng.integers(-20, 20, (1, shape[1])))
    return (rng.normal(size=shape) * sizes).astype(BF16)


def numpy_blocks(x):
    blocks = f64(x).reshape(len(x), -1, 128)
    amax = np.abs(blocks).max(-1)
    scale = np.exp2(np.maximum(np.ceil(np.log2(np.where(amax == 0, 448, amax) / 448)), -127))
    return Blocks((blocks / scale[..., None]).reshape(x.shape).astype(E4M3), scale.T.astype(F32))


def assert_same_bytes(actual, expected):
    np.testing.assert_array_equal(actual.scale, expected.scale)
    np.testing.assert_array_equal(raw_bytes(actual.data), raw_bytes(expected.data))


def exact_operand(seed, shape, scale_shape):
    """Small integers and scales, so that FP32 sums are exact in any order."""
    rng = np.random.default_rng(seed)
    data = rng.integers(-4, 5, shape).astype(np.float32).astype(E4M3)
    return data, np.exp2(rng.integers(-2, 3, scale_shape)).astype(F32)


def exact_blocks(seed, free, contracted):
    blocks = Blocks(*exact_operand(seed, (free, contracted), (contracted // 128, free)))
    return blocks, f64(blocks.data) * blocks.scale.T.repeat(128, 1)


def exact_weight(seed, *shape):
    data, scale = exact_operand(seed, shape, (*shape[:-2], shape[-2] // 128, shape[-1] // 128))
    return (data, scale), f64(data) * scale.repeat(128, -1).repeat(128, -2)


def assert_rounds_to(actual, expected, dtype):
    assert actual.dtype == dtype
    np.testing.assert_array_equal(f64(actual), f64(expected.astype(dtype)))


def laid_out(sizes, rows):
    """The table, and each group's rows with the row at which its blocks start."""
    ends = np.cumsum(sizes)
    firsts = itertools.accumulate((-(-size // 128) * 128 for size in sizes), initial=0)
    spans = [
        (slice(end - size, end), slice(first, first + -(-size // 128) * 128))
        for end, size, first in zip(ends, sizes, firsts, strict=False)
    ]
    return row_blocks(jnp.asarray(ends, jnp.int32), rows), spans


def test_the_quantizer_gives_transformer_engines_bytes_in_both_directions():
    golden = np.load(GOLDEN / "te_formats.npz")
    x, data, scale = (golden[f"blockwise_1x128_pow2/{key}"] for key in ("x", "data", "scale"))
    padded = np.pad(x, ((0, 128 - len(x)), (0, 0))).view(BF16)
    by_rows, none = quantize([padded], columns=False, interpret=True)
    nothing, by_columns = quantize([padded.T], rows=False, interpret=True)
    assert none is nothing is None
    for blocks in (by_rows, by_columns):
        np.testing.assert_array_equal(raw_bytes(blocks.data)[: len(x)], data)
        np.testing.assert_array_equal(blocks.scale.T[: len(x)], scale)


def test_the_quantizer_joins_segments():
    x = wide_range(0, (256, 384))
    x[5, :128], x[128:, 300] = 0, 0
    by_rows, by_columns = quantize([x[:, :256], x[:, 256:]], interpret=True)
    assert_same_bytes(by_rows, numpy_blocks(x))
    assert_same_bytes(by_columns, numpy_blocks(x.T))


def test_every_normal_bf16_value_is_right_as_a_maximum_and_as_an_element():
    bits = np.arange(0x80, 0x7F80, dtype=np.uint16).reshape(-1, 128)
    # Each row is one binade, so each of the 128 mantissas is some column's maximum.
    x = np.concatenate([bits, bits[:2] | 0x8000]).view(BF16)
    by_rows, by_columns = quantize([x], interpret=True)
    assert_same_bytes(by_rows, numpy_blocks(x))
    assert_same_bytes(by_columns, numpy_blocks(x.T))


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_block_that_is_not_finite_becomes_nan_and_no_other_does(value):
    x = wide_range(1, (256, 128))
    x[130, 7] = value
    for blocks, (free, block) in zip(
        quantize([x], interpret=True), [(130, 0), (7, 1)], strict=True
    ):
        assert np.argwhere(~np.isfinite(blocks.scale)).tolist() == [[block, free]]
        is_nan = np.isnan(f64(blocks.data))
        assert is_nan[free, 128 * block : 128 * block + 128].all()
        assert is_nan.sum() == 128


def test_the_quantizer_starts_blocks_at_each_groups_first_row():
    sizes, x = [0, 131, 0, 1, 128, 77], wide_range(2, (384, 128))
    x[sum(sizes) :] = np.nan
    table, spans = laid_out(sizes, len(x))
    by_rows, by_columns = jax.tree.map(np.asarray, quantize([x], table, interpret=True))
    for rows, own in (span for span, size in zip(spans, sizes, strict=True) if size):
        group = np.pad(x[rows], ((0, -len(x[rows]) % 128), (0, 0)))
        assert_same_bytes(Blocks(by_rows.data[own], by_rows.scale[:, own]), numpy_blocks(group))
        scale = by_columns.scale[own.start // 128 : own.stop // 128]
        assert_same_bytes(Blocks(by_columns.data[:, own], scale), numpy_blocks(group.T))


# Three blocks leave the second SM of a pair, and the second half of a tile, outside the output.
DENSE_CASES = [
    pytest.param((384, 384, 512), Tiles(), id="default"),
    pytest.param((128, 128, 128), Tiles(), id="one block", marks=slow),
    pytest.param((640, 256, 256), Tiles(128, 5, None, 2), id="narrow", marks=slow),
    pytest.param((384, 640, 256), Tiles(256, 4, "columns", 2), id="columns", marks=exhaustive),
    pytest.param((1152, 384, 128), Tiles(128, 2, "rows", 4), id="bands", marks=exhaustive),
]


@pytest.mark.parametrize(("shape", "tiles"), DENSE_CASES)
def test_the_gemm_with_a_weight_is_exact(shape, tiles):
    m, n, k = shape
    (a, a_values), (w, w_values) = exact_blocks(0, m, k), exact_weight(1, n, k)
    y = gemms.gemm(a, *w, BF16, tiles=tiles, interpret=True)
    assert_rounds_to(y, a_values @ w_values.T, BF16)


@pytest.mark.parametrize(("shape", "tiles"), DENSE_CASES)
@pytest.mark.slow
def test_the_gemm_for_dw_is_exact(shape, tiles):
    m, n, k = shape
    (a, a_values), (b, b_values) = exact_blocks(0, m, k), exact_blocks(1, n, k)
    dw = gemms.gemm_dw(a, b, F32, tiles=tiles, interpret=True)
    assert_rounds_to(dw, a_values @ b_values.T, F32)


GROUPED_CASES = [
    # 63 rows take every size of copy, and 64 and 65 lie either side of a consumer's edge.
    pytest.param([0, 191, 0, 64, 65], 512, 384, BF16, id="ragged"),
    pytest.param([0, 0], 128, 128, F32, id="empty", marks=slow),
    pytest.param([1, 127, 128], 256, 256, F32, id="full", marks=exhaustive),
    pytest.param([1] * 9, 128, 128, BF16, id="single rows", marks=exhaustive),
]


@pytest.mark.parametrize(("sizes", "rows", "n", "dtype"), GROUPED_CASES)
@pytest.mark.slow
def test_the_grouped_gemm_is_exact_and_reads_only_what_a_group_owns(sizes, rows, n, dtype):
    table, spans = laid_out(sizes, rows)
    a, a_values = exact_blocks(0, 128 * len(table.group), 256)
    w, w_values = exact_weight(1, len(sizes), n, 256)
    expected, is_used = np.zeros((rows, n)), np.zeros(len(a.data), bool)
    for size, (out, own), weight in zip(sizes, spans, w_values, strict=True):
        expected[out] = a_values[own][:size] @ weight.T
        is_used[own][:size] = True
    a.scale[:, ~is_used], w[1][np.equal(sizes, 0)] = np.nan, np.nan
    y = gemms.grouped_gemm(a, *w, table, rows, dtype, interpret=True)
    assert_rounds_to(y, expected, dtype)


@pytest.mark.parametrize(("sizes", "rows", "n", "dtype"), GROUPED_CASES)
@pytest.mark.slow
def test_the_grouped_gemm_for_dw_is_exact_and_zero_for_an_empty_group(sizes, rows, n, dtype):
    table, spans = laid_out(sizes, rows)
    depth = 128 * len(table.group)
    (a, a_values), (b, b_values) = exact_blocks(0, 256, depth), exact_blocks(1, n, depth)
    a.scale[spans[-1][1].stop // 128 :] = np.nan
    dw = gemms.grouped_gemm_dw(a, b, table, rows, dtype, interpret=True)
    expected = np.stack([a_values[:, own] @ b_values[:, own].T for _, own in spans])
    assert_rounds_to(dw, expected, dtype)


@slow
def test_no_ragged_edge_is_copied_past_the_last_column(monkeypatch):
    # A GPU would write there into the next row, where the interpreter clips.
    copy_rows, columns = pipeline._copy_rows, set()

    def note(column, count):
        columns.update([int(column)] if count else [])

    def spy(source, target, row, count):
        jax.debug.callback(note, target.transforms[0].indices[-1].start, count)
        copy_rows(source, target, row, count)

    monkeypatch.setattr(pipeline, "_copy_rows", spy)
    table, (w, _) = laid_out([1], 128)[0], exact_weight(1, 1, 384, 128)
    a, _ = exact_blocks(0, 128 * len(table.group), 128)
    jax.block_until_ready(gemms.grouped_gemm.__wrapped__(a, *w, table, 128, BF16, interpret=True))
    assert columns == set(range(0, 384, 64))


@slow
def test_the_tiles_of_uneven_shares_go_to_several_clusters(monkeypatch):
    monkeypatch.setattr(mosaic, "_INTERPRETED_SMS", 6)
    (a, a_values), (w, w_values) = exact_blocks(0, 512, 128), exact_weight(1, 512, 128)
    assert_rounds_to(gemms.gemm(a, *w, F32, interpret=True), a_values @ w_values.T, F32)


@slow
def test_the_interpreter_reports_a_missing_fence():
    # A race leaves the interpreter unusable, so this one has a process to itself.
    done = subprocess.run([sys.executable, "-c", UNFENCED], capture_output=True, text=True)
    assert "RACE DETECTED" in done.stdout + done.stderr


def test_what_the_kernels_cannot_take_is_refused():
    (a, _), (w, _) = exact_blocks(0, 256, 256), exact_weight(1, 256, 256)
    with pytest.raises(InputError, match=r"multiples of 128, not bfloat16\[100, 128\]"):
        quantize([wide_range(0, (100, 128))])
    with pytest.raises(InputError, match=r"not \[256, 256\] and \[256, 128\]"):
        gemms.gemm(a, w[0][:, :128], w[1], BF16)
    with pytest.raises(InputError, match="does not fit in shared memory"):
        gemms.gemm(a, *w, BF16, tiles=Tiles(stages=5))
    with pytest.raises(InputError, match="128 or 256 columns"):
        Tiles(columns=192)
    with pytest.raises(InputError, match="share no weight"):
        gemms.grouped_gemm(a, *w, laid_out([3], 128)[0], 128, BF16, tiles=Tiles(pair="rows"))
