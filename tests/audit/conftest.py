import jax
import pytest


@pytest.fixture(autouse=True)
def _as_users_write():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield
