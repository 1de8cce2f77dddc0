import jax
import jax.numpy as jnp
import optax

from jaxprec.programs.constants import constants_digest


def test_optimizers_with_other_settings_are_told_apart():
    def digest(peak=1e-3, decay_steps=100, **options):
        optimizer = optax.adamw(optax.cosine_decay_schedule(peak, decay_steps), **options)
        weights = jnp.ones(3)
        update = jax.jit(lambda state: jax.jit(optimizer.update)(weights, state, weights))
        with jax.numpy_dtype_promotion("standard"):
            return constants_digest(update.trace(jax.eval_shape(optimizer.init, weights)))

    assert digest() == digest()
    assert len({digest(), digest(1.00001e-3), digest(decay_steps=101), digest(b2=0.95)}) == 4
