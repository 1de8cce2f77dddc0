"""A stock Linen transformer with `scan`, `remat` and logical partitioning."""

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

RULES = [("batch", "rows"), ("mlp", "model"), ("embed", None), ("depth", None)]
WIDTH = 64


def named(*axes):
    return nn.with_logical_partitioning(nn.initializers.lecun_normal(), axes)


class Block(nn.Module):
    dtype: object

    @nn.compact
    def __call__(self, x, _):
        x += nn.MultiHeadAttention(2, dtype=self.dtype)(nn.RMSNorm(dtype=self.dtype)(x))
        h = nn.LayerNorm(dtype=self.dtype)(x)
        h = nn.Dense(128, dtype=self.dtype, kernel_init=named("embed", "mlp"), name="up")(h)
        h = nn.Dense(WIDTH, dtype=self.dtype, kernel_init=named("mlp", "embed"), name="down")(
            nn.gelu(h)
        )
        return x + h, None


class Transformer(nn.Module):
    dtype: object = None

    @nn.compact
    def __call__(self, ids):
        x = nn.Embed(8, WIDTH, dtype=self.dtype)(ids)
        layers = nn.scan(
            nn.remat(Block),
            variable_axes={"params": 0},
            split_rngs={"params": True},
            length=2,
            metadata_params={nn.PARTITION_NAME: "depth"},
        )
        x, _ = layers(self.dtype, name="layers")(x, None)
        return nn.Einsum((WIDTH, 8), "btd,dv->btv", dtype=self.dtype, name="head")(x)


def loss(model, variables, ids):
    logits = model.apply(variables, ids).astype(jnp.float32)
    return optax.softmax_cross_entropy(logits, jax.nn.one_hot((ids + 1) % 8, 8)).mean()


def users_step(model, mesh, shape):
    """The step, and the shapes of its arguments with their shardings."""
    boxed = jax.eval_shape(Transformer().init, jax.random.key(0), jnp.zeros(shape, int))
    shardings = nn.logical_to_mesh_sharding(nn.get_partition_spec(boxed), mesh, RULES)
    variables = jax.tree.map(lambda x, s: x.update(sharding=s), nn.unbox(boxed), shardings)

    def step(variables, ids):
        value, gradients = jax.value_and_grad(loss, 1)(model, variables, ids)
        return jax.tree.map(lambda x, g: x - 0.1 * g, variables, gradients), value

    ids = jax.ShapeDtypeStruct(shape, jnp.int32, sharding=NamedSharding(mesh, P("rows")))
    return jax.jit(step, out_shardings=(shardings, NamedSharding(mesh, P()))), variables, ids
