"""Models from other people's packages, each as a loss, with the rivals of autocast."""

import dataclasses
import re
from collections.abc import Callable

import equinox as eqx
import esm2quinox
import haiku as hk
import jax
import jax.numpy as jnp
import mamba2_jax
import nano_moe
import numpy as np
import optax
import pdequinox
import qwix
from flax import nnx
from qwix._src.core.dot_general_qt import DotGeneralQtConfig, dot_general_qt

from jaxprec.programs.interpreter import Interpreter
from support.jaxpr_matmuls import matmuls_of

E4M3, E5M2 = jnp.float8_e4m3fn, jnp.float8_e5m2


@dataclasses.dataclass(frozen=True)
class Case:
    """`loss(params, batch)`, with `init(key)` and `batch(seed)`.

    Attributes:
      exempt: Patterns of the weights that no format reaches, with their dtypes.
      with_qwix: The loss of the model that `qwix.quantize_model` makes. It takes only Flax's.
    """

    init: Callable
    batch: Callable
    loss: Callable
    exempt: dict[str, str]
    with_qwix: Callable | None = None

    def exemption(self, weight):
        return next((x for pattern, x in self.exempt.items() if re.search(pattern, weight)), None)


def _tokens(rows, length, vocabulary):
    """Each row counts up from a random token."""

    def batch(seed):
        starts = np.random.default_rng(seed).integers(0, vocabulary, (rows, 1))
        return np.int32(4 + (starts + np.arange(length + 1)) % (vocabulary - 4))

    return batch


def _next_token_loss(logits, ids):
    wide = logits.astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(wide, ids[:, 1:]).mean()


def _provider(modules):
    """FP8 with one scale for a tensor, as the policy has it."""
    types = {"weight_qtype": E4M3, "act_qtype": E4M3, "bwd_qtype": E5M2}
    rule = qwix.QtRule(module_path=modules, disable_channelwise_axes=True, **types)
    return qwix.QtProvider([rule])


def linen_moe(width, layers, rows, length):
    sizes = {"d_model": width, "d_ff": 2 * width, "n_layers": layers, "block_size": length}
    model = nano_moe.NanoMoE(nano_moe.NanoMoEConfig(vocab_size=48, n_experts=3, **sizes))
    batch = _tokens(rows, length, 48)

    def loss_of(model):
        def loss(params, ids):
            logits, balance = model.apply(params, ids[:, :-1])
            return _next_token_loss(logits, ids) + 0.01 * balance

        return loss

    quantized = qwix.quantize_model(model, _provider(r".*(expert_\d+|Attention_0)/Dense_\d"))
    exempt = {"Router": "float32", "^params/Dense_0": "bfloat16"}
    return Case(
        lambda key: model.init(key, batch(0)[:, :-1]),
        batch,
        loss_of(model),
        exempt,
        loss_of(quantized),
    )


def nnx_mamba(width, layers, rows, length):
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "chunk_size": length // 2}
    config = mamba2_jax.Mamba2Config(vocab_size=48, state_size=16, head_dim=16, **sizes)
    batch = _tokens(rows, length, 48)

    def build(key):
        return mamba2_jax.Mamba2ForCausalLM(config, rngs=nnx.Rngs(key))

    def loss_of(model):
        graphdef = nnx.graphdef(model)

        def loss(params, ids):
            return _next_token_loss(nnx.merge(graphdef, params)(ids[:, :-1])["logits"], ids)

        return loss

    model = nnx.eval_shape(lambda: build(0))
    quantized = qwix.quantize_model(model, _provider(".*_proj"), batch(0), skip_nnx_init=True)
    exempt = {"embedder": "bfloat16"}
    return Case(
        lambda key: nnx.state(build(key)), batch, loss_of(model), exempt, loss_of(quantized)
    )


def _equinox(build, batch, loss, exempt):
    shapes = eqx.filter_eval_shape(build, jax.random.key(0))
    static = eqx.filter(shapes, lambda x: isinstance(x, jax.ShapeDtypeStruct), inverse=True)
    return Case(
        lambda key: eqx.filter(build(key), eqx.is_array),
        batch,
        lambda params, batch: loss(jax.vmap(eqx.combine(params, static)), batch),
        exempt,
    )


def equinox_unet(width, layers, rows, length):
    def build(key):
        options = {"hidden_channels": width // 4, "num_levels": layers, "key": key}
        return pdequinox.arch.ClassicUNet(2, 2, 2, **options)

    def batch(seed):
        side = 2 * round(length**0.5)
        return np.random.default_rng(seed).normal(size=(rows, 2, side, side)).astype(np.float32)

    def loss(model, fields):
        errors = model(fields).astype(jnp.float32) - jnp.roll(fields, 1, -1)
        return jnp.square(errors).mean()

    return _equinox(build, batch, loss, {})


def equinox_esm(width, layers, rows, length):
    return _equinox(
        lambda key: esm2quinox.ESM2(layers, width, 4, False, key),
        _tokens(rows, length, 28),
        lambda model, ids: _next_token_loss(model(ids[:, :-1]).logits, ids),
        {"logit_head/linear2": "bfloat16"},
    )


def haiku_lstm(width, layers, rows, length):
    @hk.without_apply_rng
    @hk.transform
    def model(ids):
        x, core = hk.Embed(48, width)(ids), hk.LSTM(width)
        state = jax.tree.map(lambda zeros: zeros.astype(x.dtype), core.initial_state(rows))
        x = hk.dynamic_unroll(core, x, state, time_major=False)[0]
        return hk.Linear(48, name="words")(hk.nets.MLP([width] * layers, activate_final=True)(x))

    batch = _tokens(rows, length, 48)
    return Case(
        lambda key: model.init(key, batch(0)[:, :-1]),
        batch,
        lambda params, ids: _next_token_loss(model.apply(params, ids[:, :-1]), ids),
        {"words": "bfloat16"},
    )


CASES = [equinox_unet, linen_moe, nnx_mamba, equinox_esm, haiku_lstm]


def plainly_cast(loss):
    """With BF16 parameters and inputs."""

    def narrow(x):
        return x.astype(jnp.bfloat16) if jnp.issubdtype(x.dtype, jnp.floating) else x

    return lambda *args: loss(*jax.tree.map(narrow, args))


def with_qwix(case):
    """The plain cast, with Qwix's FP8 in each matmul that the policy quantizes."""
    if case.with_qwix:
        return plainly_cast(case.with_qwix)

    def loss(params, batch):
        program = jax.make_jaxpr(case.loss)(params, batch)
        dense = (x for x in matmuls_of(program, params) if x.weight and not x.is_convolution)
        chosen = {id(x.equation) for x in dense if not case.exemption(x.weight)}
        return _Quantizing(chosen).run(program, *jax.tree.leaves((params, batch)))[0]

    return plainly_cast(loss)


class _Quantizing(Interpreter):
    def __init__(self, chosen):
        self.chosen = chosen

    def primitive(self, equation, inputs):
        if id(equation) not in self.chosen:
            return super().primitive(equation, inputs)
        types = {"lhs": E4M3, "rhs": E4M3, "dlhs_grad": E5M2, "drhs_grad": E5M2}
        config = DotGeneralQtConfig(
            **{f"{operand}_qtype": dtype for operand, dtype in types.items()},
            **{f"{operand}_disable_channelwise_axes": True for operand in types},
        )
        return [dot_general_qt(*inputs, equation.params["dimension_numbers"], config)]
