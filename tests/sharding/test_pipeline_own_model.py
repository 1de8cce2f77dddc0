"""A user's model under a pipeline, against plain differentiation of it."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxprec as jp
from jaxprec import train
from jaxprec.sharding.trees import split_model
from jaxprec.train import Pipeline
from support import exhaustive, relative_error
from support.training import dna_batch, make_steps, read_metrics, step_gradients

pytestmark = pytest.mark.whole_steps

WIDTH = 10
BATCH = dna_batch(0, rows=24)


class Calls(nnx.Variable):
    pass


class Layer(nnx.Module):
    """Of one kind for each inner width."""

    def __init__(self, inner, rngs):
        self.up = jp.nn.Linear(WIDTH, inner, rngs=rngs)
        self.down = nnx.Linear(inner, WIDTH, use_bias=False, rngs=rngs)
        self.gain = nnx.Param(jnp.float32(0.5))
        self.calls = Calls(jnp.int32(inner))

    def __call__(self, x, bias, real):
        self.calls[...] += 1
        inner = jnp.tanh(self.up(x + bias).astype(x.dtype)) * real
        return x + self.gain[...] * self.down(inner).astype(x.dtype), {
            "energy": jnp.square(inner).sum(),
            "all": x,
        }


class Model(nnx.Module):
    """Its layers share a learned bias, and its tied head reads the embeddings again."""

    def __init__(self, inners=(6, 4, 6, 6, 4), rngs=None, **options):
        self.embed = jp.nn.Embed(90, WIDTH, rngs=rngs)
        self.position = nnx.Param(jnp.zeros((24, WIDTH)))
        self.layers = jp.nn.Stack((Layer(inner, rngs) for inner in inners), **options)
        self.calls = Calls(jnp.int32(0))

    def through_layers(self, *inputs):
        return self.layers.with_side_outputs(*inputs)

    def __call__(self, ids, segment_ids):
        self.calls[...] += 1
        embedded = self.embed(ids).astype(jnp.float32)
        real = (segment_ids != 0).astype(jnp.float32)[..., None]
        x, sides = self.through_layers(embedded, jnp.sin(self.position[...])[None], real)
        return self.embed.attend(x * embedded), [side["energy"] for side in sides]


class Penalised(train.CausalLM):
    def loss(self, model, batch, counts):
        logits, energies = model(batch["input_ids"], batch["segment_ids"])
        penalty = sum(index * energy for index, energy in enumerate(energies, 1)) / 20
        total, count = jp.cross_entropy(logits, batch["labels"]).sum(), counts["targets"]
        return (total + penalty) / count.astype(jnp.float32), {"energies": jnp.stack(energies)}


def build(cls=Model, *args, **options):
    model, rng = (
        nnx.eval_shape(lambda: cls(*args, rngs=nnx.Rngs(0), **options)),
        np.random.default_rng(0),
    )
    for _, x in nnx.iter_graph(model):
        if isinstance(x, nnx.Variable):
            value = rng.normal(0, 0.4, x.shape) if isinstance(x, nnx.Param) else rng.integers(99)
            x.set_value(jax.device_put(np.asarray(value, x.dtype)))
    return model


@nnx.jit
def plainly(model, batch):
    def loss(model):
        return Penalised().loss(model, batch, Penalised().counts(batch))

    results, gradients = nnx.value_and_grad(loss, has_aux=True)(model)
    return *results, nnx.to_pure_dict(gradients)


class InARemat(Model):
    def through_layers(self, *inputs):
        return nnx.jit(nnx.remat(jp.nn.Stack.with_side_outputs))(self.layers, *inputs)


class Tied(Model):
    def __init__(self, rngs):
        super().__init__(rngs=rngs)
        self.layers[3].up.kernel = self.layers[0].up.kernel
        for index in (0, 3):
            self.layers[index].__class__ = Uncounted


class Uncounted(Layer):
    def __call__(self, x, bias, real):
        return Layer.__call__(nnx.clone(self), x, bias, real)


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (Model, {"pipeline": 2, "microbatches": 4, "stages": Pipeline(2, (3, 0, 1, 1)), "fsdp": 3}),
        exhaustive(Tied, {"pipeline": 3, "microbatches": 2, "data": 2}),
        exhaustive(InARemat, {"pipeline": 3, "microbatches": 6, "stages": Pipeline(2)}),
        exhaustive(functools.partial(Model, remat="full", offload_above=9), {"pipeline": 7}),
    ],
)
def test_everything_that_a_step_gives_is_as_on_one_device(cls, options):
    model, task = build(cls), Penalised()
    steps = make_steps(model, task=task, **options)
    inputs = steps.start(model), steps.place(BATCH), task.counts(BATCH)
    gradients, variables, loss, side, norm = jax.device_get(jax.jit(steps.gradients)(*inputs))
    before, squares = split_model(model)[1], side.pop("gradient_squares")
    expected = plainly(model, BATCH)
    found = loss, side, steps.layout.trim(gradients)
    chex.assert_trees_all_close(found, expected, rtol=1e-5, atol=1e-5)
    wanted = [np.square(x).sum() for x in jax.tree.leaves(expected[2])]
    np.testing.assert_allclose([*squares, norm**2], [*wanted, sum(wanted)], rtol=1e-4)
    times = options.get("microbatches", 1)
    counted = jax.tree.map(lambda a, b: a + times * (b - a), before, split_model(model)[1])
    chex.assert_trees_all_equal(variables, counted)
    np.testing.assert_allclose(steps.evaluate(*inputs)["loss"], expected[0], rtol=1e-5)


@pytest.mark.exhaustive
def test_code_that_a_policy_rewrites_is_as_close_to_fp32_as_on_one_device():
    def error(**options):
        model = build()
        jp.apply_policy(model, jp.Policy.named("bf16"))
        found = step_gradients(model, BATCH, "bfloat16", task=Penalised(), **options)
        return relative_error(found[1], plainly(build(), BATCH)[2])

    assert 1e-4 < error(pipeline=2, microbatches=4, stages=Pipeline(2)) < 2 * error()


@pytest.mark.slow
def test_activations_take_no_more_memory_with_four_times_the_micro_batches():
    def temporaries(microbatches):
        steps = make_steps(
            build(Model, (64,) * 4), task=Penalised(), pipeline=2, microbatches=microbatches
        )
        batch = steps.place(dna_batch(0, rows=8 * microbatches))
        compiled = steps.trace(steps.abstract_state, batch).lower().compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporaries(8) < 1.1 * temporaries(2)


@pytest.mark.slow
def test_a_checkpoint_resumes_exactly_and_goes_on_in_other_layouts(tmp_path):
    def run(folder, steps, pipeline=None, **axes):
        train.fit(
            model := build(Model, (6, 6, 6)),
            Penalised(),
            optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(0.1, momentum=0.9)),
            functools.partial(dna_batch, rows=12),
            steps=steps,
            run_dir=tmp_path / folder,
            mesh=train.make_mesh(data=1, **axes | {"pipeline": pipeline or 1}),
            microbatches=2,
            pipeline=Pipeline(2 if pipeline == 2 else 1),
        )
        assert read_metrics(tmp_path / folder)[-1]["grad_norm"] > 0.5
        return jax.device_get(split_model(model))

    run("moved", 1, pipeline=3)
    chex.assert_trees_all_equal(run("moved", 2, pipeline=3), run("straight", 2, pipeline=3))
    run("moved", 3)
    moved = run("moved", 4, pipeline=2, fsdp=2)
    chex.assert_trees_all_close(moved, run("still", 4), rtol=1e-5, atol=1e-6)


class Twice(Model):
    def through_layers(self, x, *shared):
        return super().through_layers(super().through_layers(x, *shared)[0], *shared)


class OneByOne(Model):
    def through_layers(self, x, *shared):
        for layer in self.layers:
            x, side = layer(x, *shared)
        return x, [side]


class Decayed(Model):
    def through_layers(self, *inputs):
        x, sides = super().through_layers(*inputs)
        gains = [x.gain[...] for _, x in nnx.iter_modules(self) if isinstance(x, Layer)]
        return x * sum(gain.sum() for gain in gains), sides


class Annealed(Model):
    def through_layers(self, x, *shared):
        return super().through_layers(x / self.calls[...].astype(x.dtype), *shared)


class Centred(Model):
    def through_layers(self, x, *shared):
        return super().through_layers(x - x.mean(0, keepdims=True), *shared)


class Listed(OneByOne):
    def __init__(self, inners, rngs, **options):
        super().__init__(inners, rngs)
        self.layers = nnx.List(list(self.layers))


@pytest.mark.parametrize(
    ("cls", "message"),
    [
        (Twice, "calls the stack of layers 2 times"),
        (OneByOne, "called one by one"),
        (Decayed, "a layer's variables from outside that layer"),
        (Annealed, "reads a variable that each call of the model changes"),
        (Centred, "in groups of rows"),
        (Listed, "Listed has no nn.Stack"),
    ],
)
def test_a_model_that_stages_would_change_is_refused_before_compiling(cls, message):
    def trace():
        steps = make_steps(build(cls, (6, 6), scan=False), task=Penalised(), pipeline=2)
        steps.trace(steps.abstract_state, BATCH)

    with pytest.raises(ValueError, match=f"{message}.* mesh.fsdp"):
        trace()
