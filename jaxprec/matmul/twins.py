"""Second derivatives through loops whose length depends on the data."""

from collections.abc import Callable

import jax


def with_derivatives_of(twin: Callable, fn: Callable) -> Callable:
    """`fn`, but differentiated as `twin`, which gives the same in loops of a fixed length.

    For the passes of a custom gradient: only a second derivative pays for the twin's extra work.
    """
    both = jax.custom_jvp(lambda *args: fn(*args))
    both.defjvp(lambda primals, tangents: jax.jvp(twin, primals, tangents))
    return both
