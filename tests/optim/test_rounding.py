import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxprec.optim.rounding import Noise, redrawn, round_stochastically, round_with_floats
from support import BF16, f64

pytestmark = pytest.mark.optimized
STEPS = 4000
each_way = pytest.mark.parametrize("to_bf16", [round_stochastically, round_with_floats])


def over_steps(fn):
    return f64(jax.vmap(lambda step: fn(Noise(0, step)))(jnp.arange(STEPS)))


@each_way
@pytest.mark.parametrize("lower", [1, 2 - 2**-7])
@pytest.mark.parametrize("fraction", [0.01, 0.25, 0.9])
@pytest.mark.parametrize("sign", [1, -1])
def test_each_element_goes_to_a_neighbour_without_bias(to_bf16, lower, fraction, sign):
    x = jnp.full((4, 8), sign * (lower + fraction * 2**-7))
    went_up = (over_steps(lambda noise: to_bf16(x, noise.bits(x.shape))) * sign - lower) * 2**7
    assert set(went_up.ravel()) == {0, 1}
    deviation = np.sqrt(fraction * (1 - fraction) / STEPS)
    np.testing.assert_allclose(went_up.mean(0), fraction, atol=4.5 * deviation)


@pytest.mark.slow
def test_noise_is_uncorrelated_between_elements_leaves_and_steps():
    def draw(noise):
        first = [noise.bits((2, 3, 1025), (jax.tree_util.DictKey(name),)) for name in "ab"]
        return jnp.stack([*first, *map(redrawn, first)])[..., [0, 1, 2, 512, 1024]] >> 16

    draws = over_steps(draw).reshape(STEPS, -1)
    correlation = np.corrcoef(np.hstack([draws[1:], draws[:-1]]).T)
    assert np.abs(correlation - np.eye(len(correlation))).max() < 5 / np.sqrt(STEPS)


def test_noise_does_not_repeat_after_2_to_the_32_elements():
    # XLA computes only the elements that the slice keeps.
    corner = jax.jit(lambda step: Noise(step).bits((2, 2**16, 2**16))[:, :1, :64] >> 16)(1)
    assert (corner[0] != corner[1]).mean() > 0.9


@each_way
def test_what_bf16_holds_exactly_is_left_alone(to_bf16):
    nans = np.array([0x7FFFFFFF, 0xFFFFFFFF, 0x7F800001], np.uint32).view(np.float32)
    x = np.concatenate([np.float32([0, 1, -3.5, np.inf, -np.inf, jnp.finfo(BF16).max]), nans])
    rounded = over_steps(lambda noise: to_bf16(jnp.asarray(x), noise.bits(x.shape)))
    np.testing.assert_array_equal(rounded[:, :6], np.broadcast_to(x[:6], (STEPS, 6)))
    assert np.isnan(rounded[:, 6:]).all()
