import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

import jaxprec as jp
from support import BF16, F32, f64, normal


@pytest.mark.parametrize("dtype", [BF16, jnp.float16, F32])
@pytest.mark.parametrize("spread", [0, 1, 50])
def test_the_loss_is_fp32_whatever_the_logits_are(dtype, spread):
    logits, labels = normal(0, (8, 100), dtype) * spread, np.arange(8) * 12
    loss = jp.cross_entropy(logits, labels)
    chex.assert_type(loss, F32)
    np.testing.assert_allclose(
        loss, -log_softmax(f64(logits), -1)[range(8), labels], rtol=1e-6, atol=1e-5
    )


def test_an_ignored_position_gives_nothing_even_if_its_logits_are_nan():
    logits, labels = jnp.array([[0.0, 0.0], [np.nan, np.inf]]), jnp.array([1, -100])
    loss, gradient = jax.value_and_grad(lambda x: jp.cross_entropy(x, labels).sum())(logits)
    np.testing.assert_allclose(loss, np.log(2), rtol=1e-6)
    np.testing.assert_allclose(gradient, [[0.5, -0.5], [0, 0]], rtol=1e-6)


def test_bad_labels_are_not_quiet():
    assert np.isnan(jp.cross_entropy(jnp.zeros(3), jnp.array(3)))
    with pytest.raises(ValueError, match=r"integer labels of shape \(2,\)"):
        jp.cross_entropy(jnp.zeros((2, 3)), jnp.zeros((2, 3)))
