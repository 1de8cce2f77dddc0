"""A loss gets the same value in a step as outside it, whatever it reads of the model."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxprec as jp
from jaxprec import train
from jaxprec.recipe.build import Experiment
from jaxprec.recipe.load import load_recipe
from jaxprec.sharding.reach import Reach, find_reach
from support import BF16, F32, exhaustive
from support.training import (
    dna_batch,
    make_steps,
    redrawn,
    step_gradients,
    tiny_deepseek,
    tiny_llama,
    tiny_nemotron,
)

BATCH = {"x": np.random.default_rng(0).normal(size=(4, 8, 32)).astype(np.float32)}


class Power(nnx.Variable):
    pass


class Layer(nnx.Module):
    sequence_parallel = True

    def __init__(self, matmul, rngs):
        options = {} if matmul == "native" else {"matmul": matmul, "dtype": BF16}
        self.norm = jp.nn.RMSNorm(32, rngs=rngs)
        self.dense = jp.nn.Linear(32, 32, **options, rngs=rngs)
        self.power = Power(jnp.zeros(()))

    def __call__(self, x):
        return self.dense(self.norm(x)).astype(F32)


class Noting(Layer):
    def __call__(self, x):
        y = super().__call__(x)
        self.power[...] = jnp.square(y).mean()
        return y


class Model(nnx.Module):
    sequence_parallel = True

    def __init__(self, layer, matmul, rngs):
        self.layers = jp.nn.Stack([layer(matmul, rngs) for _ in range(3)])
        self.head = Layer(matmul, rngs)

    def __call__(self, x):
        return self.head(self.layers(x))


def build(layer=Layer, matmul="native"):
    return redrawn(nnx.eval_shape(lambda: Model(layer, matmul, nnx.Rngs(0))), 0)


def leaves(model, kind=nnx.Param):
    return jax.tree.leaves(nnx.state(model, kind))


def decay(model, x):
    return sum(jnp.square(w.astype(F32)).sum() for w in leaves(model) if w.ndim > 1)


def decay_of_the_head(model, x):
    """Each row bears its share, so that nothing but the leaves tells it from a sum over rows."""
    return decay(model.head, x) * len(x) / len(BATCH["x"])


def auxiliary_loss(model, x):
    model(x)
    return sum(power.mean() for power in leaves(model, Power))


def one_by_one(model, x):
    return sum(layer(x).sum() for layer in model.layers)


def by_depth(model, x):
    return model(x).sum() / len(model.layers)


def by_kind(model, x):
    return model(x).sum() * sum(isinstance(layer, Layer) for layer in model.layers)


def by_modules(model, x):
    return model(x).sum() / sum(isinstance(layer, Layer) for _, layer in nnx.iter_modules(model))


def by_parameters(model, x):
    return model(x).sum() / sum(w.size for w in leaves(model.head))


def raw_value(model, x):
    return (x @ model.head.dense.kernel.get_value()).sum()


def halved_weights(model, x):
    graphdef, params, rest = nnx.split(model.head, nnx.Param, ...)
    halved = jax.tree.map(lambda w: w / 2 if jnp.issubdtype(w.dtype, F32) else w, params)
    return nnx.merge(graphdef, halved, rest)(x).sum()


def with_a_teacher(model, x):
    graphdef, state = nnx.split(model)
    teacher = nnx.merge(graphdef, jax.lax.stop_gradient(state))
    return (nnx.remat(lambda model, x: model(x))(model, x) * teacher(x)).sum()


def whole_kernel(model, x):
    return (model(x) @ model.head.dense.kernel[...]).sum()


class Task(train.Task):
    def __init__(self, fn):
        self.fn = fn

    def counts(self, batch):
        return {}

    def loss(self, model, batch, counts):
        return self.fn(model, batch["x"]), {}


class Declared(Task):
    sequence_parallel = True


@pytest.mark.parametrize(
    ("fn", "matmul", "mesh", "task"),
    [
        (decay, "native", {}, Task),
        (decay, "mxfp8", {}, Declared),
        exhaustive(decay, "nvfp4", {"fsdp": 2}, Task),
        (decay_of_the_head, "native", {"fsdp": 2}, Task),
        exhaustive(decay_of_the_head, "fp8", {"fsdp": 2, "tensor": 2}, Declared),
        (auxiliary_loss, "native", {}, Task),
        exhaustive(auxiliary_loss, "native", {"fsdp": 2}, Task),
        exhaustive(one_by_one, "native", {"fsdp": 2}, Task),
        (by_depth, "native", {}, Task),
        exhaustive(by_depth, "native", {"pipeline": 2, "microbatches": 2}, Declared),
        exhaustive(by_kind, "native", {}, Task),
        exhaustive(by_modules, "native", {}, Task),
        exhaustive(by_parameters, "mxfp8", {"fsdp": 2}, Task),
        exhaustive(raw_value, "mxfp8", {"fsdp": 2}, Task),
        exhaustive(halved_weights, "mxfp8", {}, Task),
    ],
)
def test_the_loss_and_its_gradients_are_those_of_flax(fn, matmul, mesh, task):
    model = build(Noting if fn is auxiliary_loss else Layer, matmul)
    expected = nnx.jit(nnx.value_and_grad(fn))(nnx.clone(model), BATCH["x"])
    found = step_gradients(model, BATCH, task=task(fn), **mesh)
    tolerance = 1e-4 if matmul == "native" else 1e-2
    for own, theirs in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(own, theirs, atol=tolerance * np.abs(theirs).max())


def reach_of(fn, model, inputs):
    """A function that always fails reaches nothing either."""
    results = []
    reach = find_reach(lambda *xs: results.append(fn(*xs)) or results[-1], model, inputs)
    assert results
    return reach


@pytest.mark.parametrize(
    ("fn", "into_stacks", "into_weights"),
    [
        (decay, True, True),
        (decay_of_the_head, False, True),
        (auxiliary_loss, True, False),
        (one_by_one, True, False),
        (by_depth, False, False),
        (by_kind, True, False),
        (by_modules, True, False),
        (by_parameters, False, True),
        (raw_value, False, True),
        (halved_weights, False, True),
        (with_a_teacher, False, False),
        (whole_kernel, False, False),
    ],
)
def test_only_what_would_be_noticed_is_given_up(fn, into_stacks, into_weights):
    assert reach_of(fn, build(Noting), BATCH["x"]) == Reach(into_stacks, into_weights)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (tiny_llama, {"remat": "keep_matmuls"}),
        exhaustive(tiny_deepseek, {"num_layers": 4, "offload_above": 64}),
        exhaustive(tiny_nemotron, {"pattern": "MEME*"}),
    ],
)
def test_our_own_layers_notice_nothing(make, options):
    task, batch = train.CausalLM(), dna_batch(0)

    def loss(model, rows):
        return task.loss(model, rows, task.counts(rows))

    assert reach_of(loss, make("nvfp4", **options), batch) == Reach()


def test_a_task_may_ask_for_the_states_between_layers():
    def probed(model, ids):
        (hidden,) = model.hidden_states(ids, depths=[1])
        return jnp.square(hidden - 1).sum() / hidden.size

    model, batch = tiny_llama(), {"x": dna_batch(0)["input_ids"]}
    loss, _ = step_gradients(model, batch, task=Task(probed))
    np.testing.assert_allclose(loss, nnx.jit(probed)(model, batch["x"]), rtol=1e-5)


def test_nor_do_flaxs_under_a_policy():
    class Recurrent(nnx.Module):
        def __init__(self, rngs):
            self.rnn = nnx.RNN(nnx.GRUCell(32, 32, rngs=rngs))
            self.attention = nnx.MultiHeadAttention(2, 32, decode=False, rngs=rngs)
            self.layers = jp.nn.Stack([nnx.Linear(32, 32, rngs=rngs) for _ in range(2)])

        def __call__(self, x):
            return self.layers(self.attention(self.rnn(x)))

    def converted():
        jp.apply_policy(model := Recurrent(nnx.Rngs(0)), jp.Policy.named("nvfp4"))
        return model

    with jax.numpy_dtype_promotion("standard"):
        reach = reach_of(lambda model, x: model(x), nnx.eval_shape(converted), BATCH["x"])
    assert reach == Reach(needs_keys=True)


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (decay, {"microbatches": 2}, "Micro-batches would change"),
        (decay_of_the_head, {"pipeline": 2, "microbatches": 2}, r"as `layer.kernel\[...\]`"),
        (by_modules, {"pipeline": 2, "microbatches": 2}, "reaches into an nn.Stack"),
    ],
)
def test_such_a_loss_is_refused_where_it_would_be_wrong(fn, options, message):
    steps = make_steps(build(), task=Declared(fn), **options)
    with pytest.raises(ValueError, match=message):
        steps.trace(steps.abstract_state, BATCH)


def test_a_recipe_counts_the_flops_of_layers_that_are_called_one_by_one(tmp_path):
    (tmp_path / "net.py").write_text(
        "import jaxprec as jp\n"
        "from flax import nnx\n"
        "class Net(nnx.Module):\n"
        "    def __init__(self, rngs):\n"
        "        self.embed = jp.nn.Embed(256, 256, rngs=rngs)\n"
        "        self.layers = jp.nn.Stack([jp.nn.Linear(256, 256, rngs=rngs) for _ in 'ab'])\n"
        "    def __call__(self, ids, segments):\n"
        "        return self.layers[1](self.layers[0](self.embed(ids)))\n"
    )
    recipe = load_recipe("quickstart", [f"model={{name: '{tmp_path}/net.py:Net'}}"])
    experiment, data = Experiment(recipe).for_tracing(train.make_mesh(data=1))
    tokens = recipe.train.batch_size * recipe.data.seq_len
    assert sum(experiment.flops_per_batch(data).values()) == 6 * tokens * 2 * 256**2
