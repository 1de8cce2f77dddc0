"""A small transformer in plain JAX, and ways to see the dtypes of a traced program."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from support import equations, normal

WIDTH, HEADS, VOCABULARY = 32, 2, 48
TOKENS = np.random.default_rng(0).integers(VOCABULARY, size=(4, 9), dtype=np.int32)


def matrices(**shapes):
    return {
        name: normal(seed, shape) * shape[-2] ** -0.5
        for seed, (name, shape) in enumerate(shapes.items())
    }


def transformer(layers=2):
    square = (WIDTH, WIDTH)
    block = matrices(q=square, k=square, v=square, o=square, up=(WIDTH, 64), down=(64, WIDTH))
    block["bias"] = normal(7, (64,))
    ends = matrices(table=(VOCABULARY, WIDTH), last=(WIDTH, VOCABULARY))
    return ends | {
        "layers": [jax.tree.map(lambda w, n=n: w[:: (-1) ** n], block) for n in range(layers)]
    }


def norm(x):
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)


def block(w, x):
    h = norm(x)
    with jax.named_scope("attention"):
        q, k, v = ((h @ w[name]).reshape(*x.shape[:2], HEADS, -1) for name in "qkv")
        scores = jnp.einsum("bthd,bshd->bhts", q, k) / 4
        scores = jnp.where(np.tri(x.shape[1], dtype=bool)[None, None], scores, -1e9)
        mixed = jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(scores), v)
        x = x + mixed.reshape(x.shape) @ w["o"]
    return x + jax.nn.gelu(norm(x) @ w["up"] + w["bias"][None, None]) @ w["down"]


def logits(params, tokens, block=block):
    x = params["table"][tokens]
    if isinstance(params["layers"], dict):
        x, _ = lax.scan(lambda x, w: (block(w, x), None), x, params["layers"])
    else:
        for w in params["layers"]:
            x = block(w, x)
    return norm(x) @ params["last"]


def loss(params, tokens, block=block):
    scores = jax.nn.log_softmax(logits(params, tokens[:, :-1], block))
    return -jnp.take_along_axis(scores, tokens[:, 1:, None], axis=-1).mean()


def stacked(params):
    return params | {"layers": jax.tree.map(lambda *ws: jnp.stack(ws), *params["layers"])}


def in_bf16(fn):
    """As its author would narrow it: with every weight cast."""
    return lambda w, *args: fn(jax.tree.map(lambda x: x.astype(jnp.bfloat16), w), *args)


def dtypes_of(op, fn, *args):
    """Those of the float operands of each `op` that `fn` runs."""
    found = (x for x in equations(jax.make_jaxpr(fn)(*args)) if x.primitive.name == op)
    dtypes = (v.aval.dtype for equation in found for v in equation.invars)
    return {dtype.name for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating)}


def precisions(autocast, *args):
    """Each weight's kind and precision."""
    found = autocast.report(*args).matmuls
    return {x.weight: (x.kind, x.precision) for x in found if x.weight is not None}
