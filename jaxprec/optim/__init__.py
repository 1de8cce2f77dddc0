"""optax transforms that keep their state in BF16."""

from jaxprec.optim.adam import adamw, scale_by_adam

__all__ = ["adamw", "scale_by_adam"]
