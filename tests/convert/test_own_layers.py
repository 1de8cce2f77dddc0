"""`apply_policy` reaches every layer that it does not know by class, in NNX and in Linen."""

import dataclasses
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import jaxprec as jp
from jaxprec import train
from support import BF16, F32, equations, exhaustive, normal, relative_error
from support.drop_in import fixed
from support.jaxpr_matmuls import matmuls, precisions
from support.training import tiny_llama

BF16_POLICY, FP8 = jp.Policy.named("bf16"), jp.Policy.named("fp8")
KEY, IDS = jax.random.key(0), np.int32(np.arange(12).reshape(2, 6) * 7 % 20)
X = np.asarray(normal(0, (2, 6, 8)))
NARROW, QUANTIZED, WIDE = {"bfloat16"}, {"fp8"}, {"float32"}


@pytest.fixture(autouse=True)
def _as_flax_needs():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def small(key, shape, dtype=F32):
    return fixed(key, shape, dtype) / 4


def mix_experts(x, scores, experts):
    weights, chosen = jax.lax.top_k(jax.nn.softmax(scores), 2)
    each = jnp.einsum("btd,edf->btef", x, experts)
    return (jnp.take_along_axis(each, chosen[..., None], 2) * weights[..., None]).sum(2)


def attend(x):
    return jnp.einsum("bts,bsd->btd", jax.nn.softmax(jnp.einsum("btd,bsd->bts", x, x) / 8), x)


class Raw(nnx.Module):
    def __init__(self, *shape):
        self.w = nnx.Param(small(KEY, shape))

    def __call__(self, x):
        return x @ self.w[...]


class Model(nnx.Module):
    def __init__(self):
        options = {"kernel_init": small, "rngs": nnx.Rngs(0)}
        self.embed = nnx.Embed(20, 8, embedding_init=small, rngs=nnx.Rngs(0))
        self.conv = nnx.Conv(8, 8, 3, **options)
        self.adapted = nnx.LoRALinear(
            8, 8, lora_rank=2, a_initializer=small, b_initializer=small, **options
        )
        self.rnn = nnx.RNN(nnx.SimpleCell(8, 8, recurrent_kernel_init=small, **options))
        self.gate, self.experts = Raw(8, 3), nnx.Param(small(KEY, (3, 8, 8)))
        self.out = Raw(8, 20)

    def __call__(self, ids):
        x = attend(self.rnn(self.adapted(self.conv(self.embed(ids)))))
        return self.out(x + mix_experts(x, self.gate(x), self.experts[...]))


class LinenRaw(linen.Module):
    features: int

    @linen.compact
    def __call__(self, x):
        return x @ self.param("w", small, (x.shape[-1], self.features))


class LinenModel(linen.Module):
    @linen.compact
    def __call__(self, ids):
        x = linen.Embed(20, 8, embedding_init=small, name="embed")(ids)
        x = linen.Conv(8, 3, kernel_init=small, name="conv")(x)
        cell = linen.OptimizedLSTMCell(
            8, kernel_init=small, recurrent_kernel_init=small, name="cell"
        )
        x = attend(linen.RNN(cell)(x))
        x += mix_experts(x, LinenRaw(3, name="gate")(x), self.param("experts", small, (3, 8, 8)))
        return LinenRaw(20, name="out")(x)


def converted_nnx(policy):
    """The report, the loss of the parameters, and what makes those."""
    model = nnx.eval_shape(Model)
    report = policy and jp.apply_policy(model, policy)
    graphdef = nnx.graphdef(model)

    def logits(params):
        rest = nnx.state(Model(), nnx.Not(nnx.Param))
        return nnx.merge(graphdef, params, rest)(IDS)

    return report, logits, lambda: nnx.state(Model(), nnx.Param)


def converted_linen(policy):
    model = jp.linen.apply_policy(LinenModel(), policy) if policy else LinenModel()
    report = policy and jp.linen.describe_policy(model, KEY, IDS)
    return report, lambda x: model.apply({"params": x}, IDS), lambda: model.init(KEY, IDS)["params"]


both_libraries = pytest.mark.parametrize("convert", [converted_nnx, converted_linen])


@both_libraries
def test_each_kind_of_layer_follows_the_policy_but_for_the_head_and_the_router(convert):
    report, logits, init = convert(FP8)
    shapes = jax.eval_shape(init)
    chex.assert_trees_all_equal_shapes_and_dtypes(shapes, jax.eval_shape(convert(None)[2]))
    found = matmuls(logits, shapes)
    others = {"conv/kernel": NARROW, "gate/w": WIDE, "out/w": NARROW}
    used = precisions(found)
    assert used == dict.fromkeys(used, QUANTIZED) | others
    assert len(used) == {converted_nnx: 9, converted_linen: 6}[convert]
    assert [x.precision for x in found if not x.weight] == ["bfloat16"] * 2
    assert report.changed["conv"] == "Conv, bfloat16, through autocast"
    assert report.changed["gate"].endswith("Raw, bfloat16 with FP8 matmuls, through autocast")
    assert not report.unchanged


@both_libraries
def test_an_override_names_a_layer_of_any_kind(convert):
    _, logits, init = convert(jp.Policy.named("fp8", overrides={"conv": "fp32", "out": "fp8"}))
    used = precisions(matmuls(logits, jax.eval_shape(init)))
    assert (used["conv/kernel"], used["out/w"], used["experts"]) == (WIDE, QUANTIZED, QUANTIZED)


@pytest.mark.slow
@pytest.mark.whole_steps
@pytest.mark.parametrize("convert", [converted_nnx, exhaustive(converted_linen)])
def test_the_gradient_is_flaxs_within_bf16s_error(convert):
    def gradient(policy):
        _, logits, init = convert(policy)
        return jax.jit(
            lambda: jax.grad(lambda x: jnp.square(logits(x).astype(F32)).sum())(init())
        )()

    assert 1e-4 < relative_error(gradient(BF16_POLICY), gradient(None)) < 0.05


@pytest.mark.parametrize(
    ("make", "precision"),
    [
        (lambda: Raw(8, 8), QUANTIZED),
        (lambda: nnx.LoRA(8, 2, 4, rngs=nnx.Rngs(0)), QUANTIZED),
        (lambda: nnx.ConvTranspose(8, 4, 3, rngs=nnx.Rngs(0)), NARROW),
    ],
)
def test_a_layer_alone_is_no_head_and_gives_bf16(make, precision):
    jp.apply_policy(layer := nnx.eval_shape(make), FP8)
    x = X.astype(BF16)
    assert {found.precision for found in matmuls(lambda layer: layer(x), layer)} == precision
    assert jax.eval_shape(lambda layer: layer(x), layer).dtype == BF16


def test_a_convolutions_bias_gradient_counts_past_256():
    jp.apply_policy(conv := nnx.Conv(1, 1, 1, dtype=BF16, rngs=nnx.Rngs(0)), BF16_POLICY)
    gradient = jax.jit(jax.grad(lambda conv: conv(np.ones((1, 1001, 1))).astype(F32).sum()))(conv)
    assert gradient.bias[...].tolist() == [1001]


def test_converted_models_are_equal_graphs_and_can_be_pickled_and_converted_again():
    first, second = (nnx.Sequential(Raw(8, 8), Raw(8, 4)) for _ in range(2))
    jp.apply_policy(second, BF16_POLICY)
    for model in (first, second):
        jp.apply_policy(model, FP8)
    copy = pickle.loads(pickle.dumps(first))
    assert nnx.graphdef(first) == nnx.graphdef(second) == nnx.graphdef(copy)
    assert isinstance(copy.layers[0], Raw)
    assert precisions(matmuls(lambda model: model(X), copy))["layers/0/w"] == QUANTIZED


class Stateful(Raw):
    def __init__(self):
        super().__init__(8, 8)
        self.norm = nnx.BatchNorm(8, momentum=0, rngs=nnx.Rngs(0))
        self.calls = 0

    def __call__(self, x, rngs, cache):
        self.calls += 1
        self.seen = nnx.Intermediate(x)
        cache["inputs"].append(x)
        return nnx.Dropout(0.5)(self.norm(x) @ self.w[...], rngs=rngs), self.norm


def test_what_a_call_changes_is_changed_in_the_callers_objects():
    @jax.jit
    def run(x):
        jp.apply_policy(layer := Stateful(), BF16_POLICY)
        rngs, cache = nnx.Rngs(0), {"inputs": []}
        assert layer(x, rngs, cache)[1] is layer.norm
        assert layer.calls == 1
        return layer.norm.mean[...], layer.seen[...], cache["inputs"], rngs.default.count[...]

    chex.assert_trees_all_close(run(X), (X.mean((0, 1)), X, [X], 1), atol=1e-6)


def test_a_linen_modules_state_and_random_numbers_are_the_originals():
    class Stateful(linen.Module):
        @linen.compact
        def __call__(self, x):
            self.sow("intermediates", "seen", x)
            y = LinenRaw(8)(linen.BatchNorm(use_running_average=False)(x))
            return linen.Dropout(0.5, deterministic=False)(y)

    def run(model):
        return model.apply(model.init(KEY, X), X, rngs=KEY, mutable=True)

    model = jp.linen.apply_policy(Stateful(), BF16_POLICY)
    (y, state), expected = jax.jit(lambda: (run(model), run(Stateful())))()
    chex.assert_trees_all_close(state, expected[1], atol=1e-6)
    assert 1e-4 < relative_error(y, expected[0]) < 0.02


@dataclasses.dataclass
class Output:
    value: jax.Array


@pytest.mark.parametrize(
    ("finish", "why"), [(lambda y: y if y.any() else None, "Tracer"), (Output, "not a pytree")]
)
def test_code_that_cannot_be_traced_runs_with_a_warning_and_its_layers_are_reached(finish, why):
    class Eager(nnx.Module):
        def __init__(self):
            self.raw = Raw(8, 4)

        def __call__(self, x):
            return finish(self.raw(x))

    jp.apply_policy(model := Eager(), BF16_POLICY)
    with pytest.warns(UserWarning, match=f"Eager.__call__ cannot be traced.*{why}"):
        y = model(X)
    assert 1e-4 < relative_error(getattr(y, "value", y), X @ model.raw.w[...]) < 0.01
    with pytest.raises(TypeError, match="contracting dimensions"):
        model(X[..., :3])


class Careful(Raw):
    keeps_fp32 = True


class Around(nnx.Module):
    def __init__(self):
        self.body, self.careful = tiny_llama("bf16", num_layers=1), Careful(256, 8)
        self.extra = Raw(8, 8)

    def __call__(self, ids):
        return self.extra(self.careful(self.body(ids)))

    def of_features(self, x):
        return jnp.tanh(self.extra(x)) @ self.extra.w[...]


def test_built_in_models_and_layers_that_keep_fp32_are_left_as_they_are():
    model, alone = nnx.eval_shape(lambda: (Around(), tiny_llama(FP8, num_layers=1)))
    report = jp.apply_policy(model, FP8)
    assert report.unchanged == {"careful": "Careful, which sets its own precision"}

    def ops(model):
        program = jax.make_jaxpr(lambda model: model(IDS))(model)
        return [(x.primitive, *(y.aval.dtype for y in x.outvars)) for x in equations(program)]

    expected = ops(alone)
    assert ops(model)[: len(expected)] == expected
    assert precisions(matmuls(lambda model: model(IDS), model))["careful/w"] <= {
        "bfloat16/float32",
        *WIDE,
    }
    assert precisions(matmuls(lambda x: x.of_features(X), model)) == {"extra/w": QUANTIZED}


def test_blocks_of_bare_parameters_are_counted_as_first_and_last():
    model = nnx.Sequential(*(Raw(8, 8) for _ in range(3)))
    jp.apply_policy(model, jp.Policy.named("fp8", exempt_first_layers=1))
    assert [x.precision for x in matmuls(lambda x: x(X), model)] == ["bfloat16", "fp8", "fp8"]


class Routed(nnx.Module):
    def __init__(self):
        self.experts = nnx.Param(small(KEY, (3, 8, 8)))
        self.up, self.pick = (nnx.Linear(8, n, kernel_init=small, rngs=nnx.Rngs(0)) for n in (8, 3))

    def __call__(self, x):
        x = self.up(x)
        return mix_experts(x, self.pick(x), self.experts[...])


class LinenRouted(linen.Module):
    @linen.compact
    def __call__(self, x):
        x, experts = linen.Dense(8, name="up")(x), self.param("experts", small, (3, 8, 8))
        return x + mix_experts(x, linen.Dense(3, name="pick")(x), experts)


def test_a_dense_layer_is_known_for_a_router_by_what_it_feeds():
    expected = {"up/kernel": QUANTIZED, "pick/kernel": WIDE, "experts": QUANTIZED}
    jp.apply_policy(model := nnx.eval_shape(Routed), FP8)
    assert precisions(matmuls(lambda model: model(X), model)) == expected
    step = jp.value_and_grad(lambda model, x: model(x).astype(F32).sum(), FP8)
    assert [x.precision for x in matmuls(step, model, X)].count("float32") == 3

    module = jp.linen.apply_policy(LinenRouted(), FP8)
    params = jax.eval_shape(module.init, KEY, X)["params"]
    assert precisions(matmuls(lambda x: module.apply({"params": x}, X), params)) == expected
    report = jp.linen.describe_policy(module, KEY, X)
    assert report.changed["pick"] == "Dense, float32, taken for a router"


class Tied(nnx.Module):
    def __init__(self):
        self.embed = nnx.Embed(20, 8, rngs=nnx.Rngs(0))
        self.routed = Routed()
        self.blocks = nnx.vmap(lambda: Raw(8, 8), in_axes=(), axis_size=2)()

    def __call__(self, ids, segment_ids):
        x = nnx.scan(lambda x, block: (x + block(x), None))(self.embed(ids), self.blocks)[0]
        return (x + self.routed(x)) @ self.embed.embedding[...].T


@pytest.mark.slow
@pytest.mark.whole_steps
def test_fit_trains_a_scanned_model_with_a_raw_tied_head(tmp_path, capsys):
    def batch(step):
        ids = np.int32((np.arange(9) + np.arange(8)[:, None] + step) % 20)
        return {
            "input_ids": ids[:, :-1],
            "labels": ids[:, 1:],
            "segment_ids": np.ones((8, 8), "i4"),
        }

    model, mesh = Tied(), train.make_mesh(fsdp=2, devices=jax.devices()[:2])
    options = {"steps": 80, "run_dir": tmp_path, "mesh": mesh, "log_every": 1, "policy": FP8}
    records = train.fit(model, train.CausalLM(), optax.adam(0.02), batch, **options)
    assert "XLA will split" not in capsys.readouterr().err
    assert records[-1]["loss"] < records[0]["loss"] / 5
    used = precisions(matmuls(lambda model: model(IDS, None), model))
    assert used == dict.fromkeys(used, QUANTIZED) | {
        "embed/embedding": NARROW,
        "routed/pick/kernel": WIDE,
    }
    assert "blocks/w" in used
