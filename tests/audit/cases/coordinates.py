"""Positions, times and coordinates, which need more digits than activations do."""

import jax.numpy as jnp
import numpy as np
from audit.cases.case import BF16, F16, F32, Pair, normal, reported_in, uniform

FREQUENCIES = (10000.0 ** -(np.arange(8) / 8)).astype(F32)


@reported_in("https://github.com/modelscope/DiffSynth-Studio/pull/1025")
def timestep_takes_the_models_dtype():
    def embedded(timesteps, kernel):
        angles = timesteps.astype(F32)[:, None] * FREQUENCIES
        return jnp.cos(angles).astype(BF16) @ kernel

    def bug(timesteps, kernel):
        narrow = timesteps.astype(kernel.dtype)  # born
        return embedded(narrow, kernel)

    args = uniform(16, F32, 500, 1000), normal((8, 8), BF16)
    return Pair(bug, embedded, lambda t, w: np.cos(np.outer(t, FREQUENCIES)) @ w, args)


@reported_in("https://github.com/tenstorrent/tt-metal/pull/28001")
def sampling_grid_has_128_places():
    def sample(row, grid):
        place = (grid.astype(F32) + 1) / 2 * (len(row) - 1)
        left = jnp.floor(place).astype(jnp.int32)
        weight = (place - left).astype(BF16)
        return (1 - weight) * row[left] + weight * row[left + 1]

    def bug(row, grid):
        narrow = grid.astype(row.dtype)  # born
        return sample(row, narrow)

    args = normal(1024, BF16), uniform(64, F32, -0.99, 0.99)
    return Pair(bug, sample, lambda row, at: np.interp(at, np.linspace(-1, 1, 1024), row), args)


@reported_in("https://github.com/kornia/kornia/pull/4336")
def pixel_positions_collide_past_2048():
    def bug(edges):
        columns = jnp.arange(4096, dtype=edges.dtype)  # born
        inside = (columns >= edges[:, :1]) & (columns <= edges[:, 1:])
        return inside.astype(edges.dtype)

    def twin(edges):
        columns = jnp.arange(4096, dtype=F32)
        return ((columns >= edges[:, :1]) & (columns <= edges[:, 1:])).astype(edges.dtype)

    def exact(edges):
        return 1.0 * ((np.arange(4096) >= edges[:, :1]) & (np.arange(4096) <= edges[:, 1:]))

    return Pair(bug, twin, exact, (np.array([[3000, 3008], [2500, 2512]], F16),))


@reported_in("https://github.com/sgl-project/sglang-jax/pull/1473")
def ropes_frequencies_are_rounded():
    def rotated(x, positions, frequencies):
        angles = positions.astype(F32)[:, None] * frequencies.astype(F32)
        return x[0] * jnp.cos(angles).astype(BF16) - x[1] * jnp.sin(angles).astype(BF16)

    def bug(x, positions, frequencies):
        narrow = frequencies.astype(x.dtype)  # born
        return rotated(x, positions, narrow)

    def exact(x, positions, frequencies):
        return ((x[0] + 1j * x[1]) * np.exp(1j * np.outer(positions, frequencies))).real

    positions = np.arange(8176, 8192, dtype=np.int32)
    return Pair(bug, rotated, exact, (normal((2, 16, 8), BF16), positions, FREQUENCIES))


@reported_in("https://github.com/electronmicroscopy/quantem/pull/280")
def neighbouring_samples_of_a_ray_collapse():
    def field(points):
        return jnp.exp(-jnp.square((points.astype(F32) - 0.7) / 0.004)).astype(BF16)

    def bug(origin, depths):
        points = origin.astype(BF16) + depths.astype(BF16)  # born
        return field(points)

    args = np.float32(0.69), np.linspace(0, 0.02, 32, dtype=F32)
    return Pair(
        bug,
        lambda origin, depths: field(origin + depths),
        lambda origin, depths: np.exp(-(((origin + depths - 0.7) / 0.004) ** 2)),
        args,
    )


@reported_in("https://github.com/Comfy-Org/ComfyUI/pull/16001")
def steps_of_a_noise_schedule_collide():
    def moves(levels, velocity):
        shifted = 5 * levels / (1 + 4 * levels)  # born
        sizes = shifted[1:] - shifted[:-1]
        return sizes.astype(BF16) * velocity

    def bug(levels, velocity):
        narrow = levels.astype(velocity.dtype)  # born
        return moves(narrow, velocity)

    args = np.linspace(1, 0.5, 101, dtype=F32), normal(100, BF16)
    return Pair(bug, moves, lambda s, v: np.diff(5 * s / (1 + 4 * s)) * v, args)


@reported_in("https://github.com/huggingface/candle/pull/3520")
def ropes_table_is_built_in_bf16():
    def bug(positions):
        narrow = positions.astype(BF16)  # born
        angles = jnp.outer(narrow, FREQUENCIES.astype(BF16))  # born
        return jnp.cos(angles)

    def twin(positions):
        return jnp.cos(jnp.outer(positions.astype(F32), FREQUENCIES)).astype(BF16)

    positions = np.arange(15950, 15982, dtype=np.int32)
    return Pair(bug, twin, lambda at: np.cos(np.outer(at, FREQUENCIES.astype(float))), (positions,))
