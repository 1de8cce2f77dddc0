import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxprec.programs.xla_cpu import computed_once


@pytest.mark.parametrize(
    "values", [np.float32([-2.5, -0.0, 1, 1e-30, np.inf, np.nan]), np.int32([-(2**31), 0, 1, 7])]
)
def test_computed_once_changes_no_value(values):
    np.testing.assert_array_equal(jax.jit(computed_once)(values), values, strict=True)


def test_a_table_is_computed_once_for_all_its_readers():
    def read_twice(angles, x):
        table = computed_once(jnp.cos(angles))[:, None]
        return x * table, (x + table).T

    program = jax.jit(read_twice).lower(jnp.ones((64, 16)), jnp.ones((64, 4, 16))).compile()
    assert program.as_text().count(" cosine(") == 1
