import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxprec.runs import checksums


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.bool_, np.int8, np.complex64])
@pytest.mark.parametrize("shape", [(), (7,), (3, 4, 6)])
def test_a_device_the_host_and_any_split_into_blocks_agree(dtype, shape):
    x = np.asarray(np.random.default_rng(0).integers(0, 3, shape)).astype(dtype)
    whole = checksums.on_host(x)
    assert (
        int(checksums.on_device(np.pad(x, 2)[(slice(2, None),) * x.ndim] if shape else x, shape))
        == whole
    )
    for axis in range(x.ndim):
        first, second = np.split(x, [2], axis)
        corner = [2 * (axis == other) for other in range(x.ndim)]
        terms = (
            checksums.on_host(first, [0] * x.ndim, shape),
            checksums.on_host(second, corner, shape),
        )
        assert sum(terms) % 2**32 == whole


def test_an_array_of_many_blocks_agrees_too():
    x = np.random.default_rng(0).normal(size=(300, 1000)).astype(np.float32)
    assert int(checksums.on_device(jax.device_put(x))) == checksums.on_host(x)


def test_moving_round_numbers_changes_it():
    """Most bits of 1.0 are zero, so a weighted sum would often miss this."""
    places = np.eye(4096, dtype=np.float32).reshape(-1, 64, 64)
    assert len({checksums.on_host(x) for x in places}) == len(places)
