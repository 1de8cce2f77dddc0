import math

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxprec as jp
from support import AXIS_TYPES, BF16, F32, f64, normal, user_mesh

pytestmark = pytest.mark.optimized


def rotate_as_complex(x, positions, frequencies, interleaved):
    x, pairs = f64(x), len(frequencies)
    real = np.arange(pairs) * 2 if interleaved else np.arange(pairs)
    imaginary = real + (1 if interleaved else pairs)
    turns = np.exp(1j * np.multiply.outer(positions, frequencies))[..., None, :]
    turned = (x[..., real] + 1j * x[..., imaginary]) * turns
    x[..., real], x[..., imaginary] = turned.real, turned.imag
    return x


def frequencies_of(head_dim, theta, scaling=None):
    table = jp.rope_table(jnp.array([1]), head_dim, theta, scaling=scaling)
    return np.arctan2(f64(table.sin), f64(table.cos))[0], np.hypot(*map(f64, table))[0]


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("rotated", [16, 6])
@pytest.mark.parametrize("positions", [np.arange(5), np.arange(10).reshape(2, 5) * 7])
def test_it_is_a_complex_rotation(interleaved, rotated, positions):
    x = normal(0, (2, 5, 3, 16))
    y = jp.apply_rope(x, jp.rope_table(positions, rotated, 100), interleaved=interleaved)
    frequencies = 100.0 ** (-2 * np.arange(rotated // 2) / rotated)
    np.testing.assert_allclose(
        y, rotate_as_complex(x, positions, frequencies, interleaved), atol=2e-5
    )


@pytest.mark.parametrize("dtype", [BF16, jnp.float16, F32])
def test_far_positions_and_every_frequency_stay_accurate_in_any_dtype(dtype):
    positions = np.array([256, 257, 2049, 8190, 8191])
    x = jnp.ones((5, 1, 128), dtype)
    y = jax.jit(lambda x: jp.apply_rope(x, jp.rope_table(positions, 128)))(x)
    chex.assert_type(y, dtype)
    expected = rotate_as_complex(x, positions, 1e4 ** (-np.arange(64) / 64), interleaved=False)
    # FP32 angles of 8,000 radians are good to 1e-3; a BF16 frequency would be 10 radians off.
    np.testing.assert_allclose(f64(y), expected, atol=1e-3 + float(jnp.finfo(dtype).eps) / 2)


def test_llama3_scaling_slows_long_waves_only():
    scaling = jp.Llama3Scaling(factor=8, original_max_positions=8192)
    plain, scaled = frequencies_of(128, 5e5)[0], frequencies_of(128, 5e5, scaling)[0]
    wavelength = 2 * math.pi / plain
    smooth = (8192 / wavelength - 1) / 3
    between = (1 - smooth) * plain / 8 + smooth * plain
    expected = np.select([wavelength < 2048, wavelength > 8192], [plain, plain / 8], between)
    np.testing.assert_allclose(scaled, expected, rtol=1e-5)


def test_yarn_scaling_gives_deepseek_v3s_frequencies():
    scaling = jp.YarnScaling(factor=40, original_max_positions=4096)
    scaled, amplitude = frequencies_of(64, 1e4, scaling)
    ramp = np.clip((np.arange(32) - 10) / 13, 0, 1)
    np.testing.assert_allclose(
        scaled, frequencies_of(64, 1e4)[0] * (1 - ramp + ramp / 40), rtol=1e-5
    )
    np.testing.assert_allclose(amplitude, 1.36889, rtol=1e-5)
    unscaled = jp.YarnScaling(factor=40, original_max_positions=4096, attention_factor=1)
    np.testing.assert_allclose(frequencies_of(64, 1e4, unscaled)[1], 1, rtol=1e-6)


@pytest.mark.parametrize("dtype", [BF16, jnp.float16])
@pytest.mark.parametrize("part", ["cos", "sin"])
def test_a_narrow_table_raises_where_it_is_used(part, dtype):
    table = jp.rope_table(jnp.arange(4), 8)
    table = table._replace(**{part: getattr(table, part).astype(dtype)})
    with pytest.raises(TypeError, match=f"table.{part} is {jnp.dtype(dtype)}"):
        jax.jit(jp.apply_rope)(jnp.ones((4, 1, 8), dtype), table)


@pytest.mark.parametrize("axis_type", AXIS_TYPES)
def test_under_a_users_mesh(axis_type):
    def rotate(x):
        return jp.apply_rope(x, jp.rope_table(jnp.arange(5), 8), interleaved=True)

    x = normal(0, (4, 5, 2, 8))
    with jax.set_mesh(user_mesh(axis_type)):
        y = jax.jit(rotate)(jax.device_put(x, P("rows", None, "model")))
    np.testing.assert_allclose(y, rotate(x), atol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jp.rope_table(jnp.arange(4.0), 8), "must be integers"),
        (lambda: jp.rope_table(jnp.arange(4), 7), "even"),
        (lambda: jp.apply_rope(jnp.ones((2, 4, 8)), jp.rope_table(jnp.arange(4), 8)), "T, heads"),
        (lambda: jp.apply_rope(jnp.ones((4, 2, 8)), jp.rope_table(jnp.arange(4), 16)), "at most"),
        (lambda: jp.YarnScaling(factor=0.5, original_max_positions=8), "1 or more"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_the_long_recipes_table_is_fp64s_at_a_million_positions():
    positions = np.r_[0 : 2**20 : 257, 2**20 - 1]
    scaling = jp.Llama3Scaling(factor=128, original_max_positions=8192)
    table = jax.jit(lambda x: jp.rope_table(x, 128, 5e5, scaling=scaling))(positions)
    frequencies = 5e5 ** (-np.arange(64) / 64)
    kept = np.clip((8192 * frequencies / (2 * np.pi) - 1) / 3, 0, 1)
    angles = positions[:, None] * frequencies * (kept + (1 - kept) / 128)
    np.testing.assert_allclose(f64(table), [np.cos(angles), np.sin(angles)], rtol=0, atol=1e-6)
