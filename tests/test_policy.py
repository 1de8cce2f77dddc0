import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jaxprec as jp
from support import BF16, F32
from support.training import tiny_llama


def quantized_paths(model):
    linears = [(path, m) for path, m in nnx.iter_modules(model) if isinstance(m, jp.nn.Linear)]
    return {"/".join(map(str, path)) for path, layer in linears if layer.matmul == "mxfp8"}


@pytest.mark.parametrize(
    ("name", "dtype", "matmul"),
    [("fp32", F32, "native"), ("bf16", BF16, "native"), ("mxfp8", BF16, "mxfp8")],
)
def test_presets(name, dtype, matmul):
    policy = jp.Policy.named(name)
    assert (policy.param_dtype, policy.matmul) == (F32, matmul)
    assert policy.dtype == policy.grad_dtype == policy.moment_dtype == dtype
    assert hash(policy) == hash(jp.Policy.named(name))


def test_the_head_and_the_first_and_last_layers_stay_in_bf16():
    policy = jp.Policy.named("mxfp8", exempt_first_layers=2, exempt_last_layers=1)
    model = tiny_llama(policy, num_layers=5)
    kernels = ["attention/qkv", "attention/out", "mlp/gate_up", "mlp/down"]
    assert quantized_paths(model) == {f"layers/{i}/{name}" for i in (2, 3) for name in kernels}
    assert {model.head.dtype, model.embed.dtype, model.layers[0].mlp.down.dtype} == {
        jnp.dtype(BF16)
    }
    assert {x.dtype for x in jax.tree.leaves(nnx.state(model))} == {jnp.dtype(F32)}


def test_overrides_go_by_path_and_later_ones_win():
    overrides = {
        "layers": "bf16",
        "layers/1/mlp": {"matmul": "mxfp8"},
        "head": "mxfp8",
        "**/core": {"dtype": "fp32"},
    }
    model = tiny_llama(jp.Policy.named("mxfp8", overrides=overrides), num_layers=11)
    assert quantized_paths(model) == {"layers/1/mlp/gate_up", "layers/1/mlp/down", "head"}
    assert model.layers[10].attention.core.dtype == F32


def test_the_exempt_parts_can_be_wider_than_the_rest():
    model = tiny_llama(jp.Policy.named("mxfp8", exempt_dtype=F32))
    block = model.layers[0]
    assert [m.dtype for m in (model.embed, model.head, block.attention.core, block.mlp.down)] == [
        F32
    ] * 3 + [BF16]
    assert jax.eval_shape(model, jnp.zeros((1, 4), int)).dtype == F32


def test_flaxs_own_layers_are_converted():
    rngs = nnx.Rngs(0)
    model = nnx.Dict(
        embed=nnx.Embed(4, 8, rngs=rngs),
        dense=nnx.Linear(8, 8, rngs=rngs),
        conv=nnx.Conv(8, 8, 3, rngs=rngs),
    )
    before = nnx.to_pure_dict(nnx.state(model))
    assert list(jp.apply_policy(model, jp.Policy.named("mxfp8")).changed) == [
        "embed",
        "dense",
        "conv",
    ]
    assert (type(model["embed"]), quantized_paths(model)) == (jp.nn.Embed, {"dense"})
    assert model["conv"](model["dense"](model["embed"](jnp.arange(4)))).dtype == BF16
    assert jax.tree.all(jax.tree.map(jnp.array_equal, before, nnx.to_pure_dict(nnx.state(model))))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"overrides": {"layers/0/mpl": "bf16"}}, "'layers/0/mpl' matches no layer"),
        ({"overrides": {"layers/7": "bf16"}}, "matches no layer"),
        ({"overrides": {"head": {"dytpe": "fp32"}}}, "Did you mean 'dtype'"),
        ({"dtype": jnp.float16}, "float32 or bfloat16"),
        ({"grad_dytpe": F32}, "Did you mean 'grad_dtype'"),
        ({"exempt_first_layers": -1}, "0 or more"),
    ],
)
def test_mistakes_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        nnx.eval_shape(lambda: tiny_llama(jp.Policy.named("mxfp8", **changes)))
