"""Layers and losses that look across rows give one device's result on a mesh."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax

import jaxprec as jp
from jaxprec import train
from jaxprec.errors import InputError
from support import equations, meshes, normal
from support.training import dna_batch, make_steps

pytestmark = pytest.mark.whole_steps

BATCH = {"x": normal(0, (8, 5)), "y": normal(1, (8, 5)), "class": np.arange(8, dtype=np.int32) % 3}


@pytest.fixture(autouse=True)
def _as_users_write_it():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


class Net(nnx.Module):
    def __init__(self, axis_name=None):
        rngs = nnx.Rngs(0)
        self.dense = jp.nn.Linear(5, 5, kernel_init=lambda *_: normal(2, (5, 5)), rngs=rngs)
        self.norm = nnx.BatchNorm(5, momentum=0.5, axis_name=axis_name, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.seen = nnx.Variable(jnp.zeros((), jnp.int32))
        self.peak = nnx.Variable(jnp.zeros(()))


class Loss(train.Task):
    """`fn(model, hidden, batch)` gives a total, or values for each row, whose squares are added."""

    def __init__(self, fn):
        self.fn = fn

    def counts(self, batch):
        return {"rows": len(batch["x"])}

    def loss(self, model, batch, counts):
        out = self.fn(model, model.dense(batch["x"]), batch)
        return (jnp.square(out).sum() if out.ndim else out) / counts["rows"], {}


def counting(model, h, batch):
    model.seen[...] += (h > 0).sum()
    return h


def peaking(model, h, batch):
    model.peak[...] = jnp.maximum(model.peak[...], lax.stop_gradient(h).max())
    return h


def calling(model, h, batch):
    model.seen[...] += 1
    return h


def in_layers(model, h, batch):
    def layer(carry, _):
        h, total = carry
        return (jnp.tanh(model.dense(h)), total + jnp.square(h).sum()), None

    return lax.scan(layer, (h, 0.0), length=3)[0][1]


def picked(model, h, batch):
    return jax.nn.log_softmax(h)[jnp.arange(len(h)), batch["class"]].sum()


@jax.custom_vjp
def unit_gradient(h):
    return h


unit_gradient.defvjp(lambda h: (h, None), lambda _, g: (g / jnp.linalg.norm(g),))

SEPARATE = {
    "plain": lambda m, h, b: h,
    "calls are counted": calling,
    "a scan over layers": in_layers,
    "an index into each row": picked,
    "optax's loss": lambda m, h, b: optax.softmax_cross_entropy_with_integer_labels(h, b["class"]),
    "statistics of each row": lambda m, h, b: jax.nn.standardize(h).cumsum(-1).sort(-1),
    "rows and features flattened": lambda m, h, b: h.T.reshape(-1),
    "two views": lambda m, h, b: jnp.subtract(*jnp.split(jnp.concatenate([h, b["y"]]), 2)),
    "a map over rows": lambda m, h, b: lax.map(lambda row: row / row.max(), h),
    "a penalty for each row": lambda m, h, b: h.sum() + 0.3 * len(h) * m.dense.kernel[...].sum(),
    "one draw for all rows": lambda m, h, b: h * m.dropout(jnp.ones(5)),
    "sums by class": lambda m, h, b: jax.ops.segment_sum(h, b["class"], 3).mean(),
    "running statistics": lambda m, h, b: m.norm(h, use_running_average=True),
}
MIXED = {
    "batch norm": lambda m, h, b: m.norm(h) - b["y"],
    "centring": lambda m, h, b: h - h.sum(0) / 8,
    "a scale by the maximum": lambda m, h, b: h / jnp.abs(h).max(),
    "a softmax over rows": lambda m, h, b: jax.nn.softmax(h, 0),
    "contrast": lambda m, h, b: h @ b["y"].T,
    "a neighbour": lambda m, h, b: h - jnp.roll(b["y"], 1, 0),
    "a mirror": lambda m, h, b: h - b["y"][::-1],
    "halves": lambda m, h, b: jnp.subtract(*jnp.split(h, 2)),
    "a running sum": lambda m, h, b: h.cumsum(0),
    "a mean loss": lambda m, h, b: jnp.square(h).mean(),
    "a share by the rows at hand": lambda m, h, b: h * (0.3 / len(h)),
    "a root of the total": lambda m, h, b: jnp.linalg.norm(h),
    "a penalty": lambda m, h, b: h.sum() + m.dense.kernel[...].sum(),
    "prototypes": lambda m, h, b: h - jax.ops.segment_sum(h, b["class"], 3)[b["class"]],
    "a gradient's norm": lambda m, h, b: unit_gradient(h),
}
UNSURE = {
    "dropout": lambda m, h, b: m.dropout(h),
    "a counter": counting,
    "a running maximum": peaking,
    "a partner from the data": lambda m, h, b: h - b["y"][b["class"]],
    "a partner by arithmetic": lambda m, h, b: h - b["y"][(jnp.arange(len(h)) + 1) % len(h)],
    "a carry over rows": lambda m, h, b: lax.scan(lambda c, x: (c + x, c), jnp.zeros(5), h)[1],
    "each row against all": lambda m, h, b: lax.map(lambda row: (b["y"] @ row).max(), h),
    "weights by place": lambda m, h, b: h * jnp.arange(len(h))[:, None],
    "weights from NumPy": lambda m, h, b: np.full(len(h), 1 / len(h)) @ h.sum(1),
    "chunks": lambda m, h, b: lax.map(jnp.sum, jnp.square(h.reshape(-1, 4))).sum(),
    "a fixed size": lambda m, h, b: h.reshape(8, 5) * np.arange(8)[:, None],
}


def exhaustive(*values, **options):
    return pytest.param(*values, marks=pytest.mark.exhaustive, **options)


def plain_step(fn):
    """By Flax and JAX alone, on one device."""

    @nnx.jit
    def step(model):
        loss, gradients = nnx.value_and_grad(lambda m: Loss(fn).loss(m, BATCH, {"rows": 8})[0])(
            model
        )
        nnx.update(model, jax.tree.map(jnp.subtract, nnx.state(model, nnx.Param), gradients))
        return loss

    model = Net()
    return step(model), arrays(model)


def arrays(model):
    return jax.device_get(nnx.to_pure_dict(nnx.state(model, nnx.Not(nnx.RngKey))))


def runs_on_own_rows(steps, batch=BATCH):
    counts = steps._task.counts(batch)
    program = jax.jit(steps.gradients).trace(steps.abstract_state, batch, counts).jaxpr
    return any(equation.primitive.name == "shard_map" for equation in equations(program))


def everything(model, h, batch):
    h = peaking(model, counting(model, h, batch), batch)
    return jnp.square(model.dropout(model.norm(h)) @ batch["y"].T).mean()


@pytest.mark.parametrize(
    ("fn", "mesh"),
    [
        (MIXED["batch norm"], {"data": 4}),
        pytest.param(everything, {"data": 2, "fsdp": 2, "tensor": 2}, marks=pytest.mark.slow),
        *(
            exhaustive(fn, {"data": 2, "fsdp": 2}, id=name)
            for name, fn in (SEPARATE | MIXED | UNSURE).items()
        ),
    ],
)
def test_fit_on_a_mesh_gives_a_plain_step_on_one_device(fn, mesh, tmp_path):
    model = Net()
    options = {"mesh": train.make_mesh(**mesh), "eval_batches": [BATCH], "save": False}
    (record,) = train.fit(
        model, Loss(fn), optax.sgd(1.0), lambda _: BATCH, steps=1, run_dir=tmp_path, **options
    )
    found = record["loss"], arrays(model)
    chex.assert_trees_all_close(found, plain_step(fn), rtol=1e-4, atol=1e-4)
    model = nnx.merge(*jax.device_get(nnx.split(model)))
    model.eval()
    held_out = nnx.jit(lambda model: Loss(fn).loss(model, BATCH, {"rows": 8})[0])(model)
    assert record["eval_loss"] == pytest.approx(float(held_out), rel=1e-4, abs=1e-4)


@pytest.fixture(scope="module")
def net():
    return nnx.eval_shape(Net)


@pytest.mark.parametrize("name", SEPARATE)
def test_a_sum_over_rows_keeps_our_collectives_and_takes_microbatches(net, name):
    assert runs_on_own_rows(make_steps(net, task=Loss(SEPARATE[name]), data=2, microbatches=2))


@pytest.mark.parametrize("name", UNSURE)
def test_what_may_depend_on_the_grouping_is_not_split_by_rows(net, name):
    assert not runs_on_own_rows(make_steps(net, task=Loss(UNSURE[name]), data=2))


@pytest.mark.parametrize("name", MIXED)
def test_microbatches_that_would_change_the_loss_are_refused_with_the_line(net, name):
    steps = make_steps(net, task=Loss(MIXED[name]), microbatches=2)
    with pytest.raises(
        InputError, match=r"\(.*(row_mixing|normalization).py:\d+\). Set microbatches to 1"
    ):
        steps.trace(steps.abstract_state, BATCH)


@pytest.mark.slow
def test_microbatches_of_dropout_and_counters_are_the_same_on_a_mesh():
    def run(**mesh):
        task = Loss(lambda m, h, b: m.dropout(counting(m, h, b)))
        steps = make_steps(Net(), task=task, microbatches=2, **mesh)
        state, _ = steps.train(steps.start(Net()), steps.place(BATCH))
        return jax.device_get([steps.unpadded(state.params), state.variables["seen"]])

    chex.assert_trees_all_close(run(data=2, fsdp=2), run(), atol=1e-5)


def test_rows_that_are_only_regrouped_take_microbatches(net):
    steps = make_steps(net, task=Loss(UNSURE["chunks"]), microbatches=2)
    assert steps.trace(steps.abstract_state, BATCH).out_info[1]["loss"].shape == ()


def test_batch_norm_is_seen_through_a_policy():
    model = nnx.eval_shape(Net)
    jp.apply_policy(model, jp.Policy.named("bf16"))
    steps = make_steps(model, task=Loss(MIXED["batch norm"]), microbatches=2)
    with pytest.raises(InputError, match="a mean over the rows"):
        steps.trace(steps.abstract_state, BATCH)


def test_a_mesh_axis_may_be_named_by_batch_norm_alone(net):
    synchronised = nnx.eval_shape(lambda: Net(axis_name="data"))
    task = Loss(MIXED["batch norm"])
    assert not runs_on_own_rows(make_steps(synchronised, task=task, data=2, fsdp=2))
    with pytest.raises(InputError, match="names an axis of the mesh"):
        runs_on_own_rows(make_steps(net, task=Loss(lambda m, h, b: lax.pmean(h, "data")), data=2))


class StockModel(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.embed, self.conv = nnx.Embed(256, 8, rngs=rngs), nnx.Conv(8, 8, 3, rngs=rngs)
        self.norms = nnx.Sequential(nnx.LayerNorm(8, rngs=rngs), nnx.GroupNorm(8, 2, rngs=rngs))
        self.attention = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)
        self.rnn = nnx.RNN(nnx.GRUCell(8, 8, rngs=rngs), rngs=rngs)
        self.dense = nnx.Linear(8, 8, rngs=rngs)

    def __call__(self, ids, segments):
        x = self.norms(self.conv(self.embed(ids) + self.embed(jnp.arange(ids.shape[1]))))
        x += self.attention(x, mask=nnx.make_causal_mask(ids))
        x = self.rnn(nnx.max_pool(x, (3,), padding="SAME"), seq_lengths=(segments > 0).sum(1))
        return self.embed.attend(self.dense(jax.nn.gelu(x)))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The policy does not reach")
@pytest.mark.parametrize("preset", [None, "fp8"])
def test_flaxs_own_layers_keep_our_collectives(preset):
    model = nnx.eval_shape(StockModel)
    if preset:
        jp.apply_policy(model, jp.Policy.named(preset))
    assert runs_on_own_rows(make_steps(model, data=2), dna_batch(0))


class OwnTask(train.CausalLM):
    pass


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "preset"),
    [
        ("llama", "fp8"),
        ("deepseek", "bf16"),
        exhaustive("nemotron", "mxfp8"),
        exhaustive("esm2", "bf16"),
    ],
)
def test_our_models_keep_our_collectives_under_a_task_of_ones_own(name, preset):
    steps = make_steps(meshes.MODELS[name](preset), task=OwnTask(), data=2)
    assert runs_on_own_rows(steps, dna_batch(0))
