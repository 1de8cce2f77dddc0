import chex
import jax
import jax.numpy as jnp
import pytest
from jax import lax

from jaxprec.programs.compiler import equations
from jaxprec.programs.scan_outputs import Fold, call_folding
from support import normal

WEIGHTS, X = {"w": normal(0, (5, 8, 8)), "b": normal(1, (5, 8))}, normal(2, (4096, 8))


def gradients():
    """Those of "b" have a second term, and so are no scan's output."""

    def loss(weights):
        def layer(x, own):
            return jnp.tanh(x @ own["w"] + own["b"][None]), x.mean()

        y, means = lax.scan(layer, X, weights)
        return y.mean() + weights["b"].sum(), means

    return jax.grad(loss, has_aux=True)(WEIGHTS)


@pytest.mark.parametrize("where", ["outside", "in scan", "in place"])
def test_a_fold_sees_each_slice_with_its_index_only_where_a_scan_gives_the_result(where):
    def folded():
        def fold(x, other, index):
            return 2 * x + other + jnp.float32(index)

        folds = jax.tree.map(lambda other: Fold(fold, other, where), WEIGHTS)
        return call_folding(gradients, folds, for_gpu=True)

    exact, means = jax.jit(gradients)()
    expected = jax.tree.map(lambda x, other: 2 * x + other, exact, WEIGHTS)
    expected["w"] += jnp.arange(5.0)[:, None, None] * float(where != "outside")
    chex.assert_trees_all_close(jax.jit(folded)(), (expected, means), atol=1e-6)
    program = list(equations(jax.make_jaxpr(folded)()))
    assert (5, 4096, 8) in {x.outvars[0].aval.shape for x in program if x.primitive.name == "empty"}
