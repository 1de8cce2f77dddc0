"""Tests for a loop of your own.

JAX_NUM_CPU_DEVICES=4 pytest examples/own_loop_test.py
"""

import chex
import jax
import jax.numpy as jnp
import optax
import own_loop
import pytest
from flax import nnx

import jaxprec as jp
from jaxprec.testing import assert_audits_clean

MESH = own_loop.make_mesh(jax.devices())


def test_a_resumed_run_is_the_unbroken_one(tmp_path):
    own_loop.main(2, tmp_path / "resumed")
    resumed = own_loop.main(4, tmp_path / "resumed")
    chex.assert_trees_all_equal(resumed, own_loop.main(4, tmp_path / "unbroken"))


def test_it_learns_and_its_state_keeps_its_form():
    run = own_loop.start(MESH)
    before = jax.tree.map(jnp.copy, nnx.state(run))
    with jax.set_mesh(MESH):
        batches = (own_loop.batch_at(step, MESH) for step in range(10))
        losses = [float(own_loop.train_step(*run, ids, "bf16")) for ids in batches]
    assert losses[-1] < 0.75 * losses[0]
    chex.assert_tree_all_finite(nnx.state(run))
    chex.assert_trees_all_equal_shapes_and_dtypes(nnx.state(run), before)
    for new, old in zip(*map(jax.tree.leaves, (nnx.state(run), before)), strict=True):
        assert new.sharding.is_equivalent_to(old.sharding, old.ndim)


@pytest.mark.parametrize(("precision", "error"), [("bf16", 0.03), ("fp8", 0.25)])
def test_the_gradients_are_those_of_one_device_in_fp32(precision, error):
    model, ids = own_loop.start(MESH)[0], own_loop.batch_at(0, MESH)
    _, ours = nnx.jit(jp.value_and_grad(own_loop.loss, jp.Policy.named(precision)))(model, ids)
    chex.assert_type(jax.tree.leaves(ours), jnp.bfloat16)
    ours = optax.tree.cast(jax.device_get(ours), jnp.float32)
    exact = nnx.jit(nnx.grad(own_loop.loss))(*jax.device_get((model, ids)))
    assert optax.tree.norm(optax.tree.sub(ours, exact)) < error * optax.tree.norm(exact)


def test_the_step_audits_clean():
    def step(model, optimizer, ids):
        return own_loop.train_step(model, optimizer, ids, "bf16"), model, optimizer

    with jax.set_mesh(MESH):
        assert_audits_clean(step, *own_loop.start(MESH), own_loop.batch_at(0, MESH))
