"""optax transforms that keep their state in BF16."""

from jaxprec.optim.adam import adamw, scale_by_adam
from jaxprec.optim.moments import cast_moments

__all__ = ["adamw", "cast_moments", "scale_by_adam"]
