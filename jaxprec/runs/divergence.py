"""Whether a run's loss has diverged. Each checkpoint stores this, so a resumed run judges alike."""

import math
from typing import Self

import pydantic


class Divergence(pydantic.BaseModel, frozen=True):
    """Attributes:

    limit: 11 times the first finite loss, or None before there is one.
    last_within: The last step whose loss was within the limit.
    has_diverged: Whether a later loss was finite and above it.
    """

    limit: pydantic.FiniteFloat | None = None
    last_within: pydantic.NonNegativeInt = 0
    has_diverged: bool = False

    def following(self, step: int, loss: float) -> Self:
        if not math.isfinite(loss):
            return self
        limit = loss + 10 * abs(loss) if self.limit is None else self.limit
        if loss > limit:
            return self.model_copy(update={"has_diverged": True})
        return type(self)(limit=limit, last_within=step)

    @property
    def after(self) -> int | None:
        """If it has diverged: the last step that began with usable weights."""
        return self.last_within if self.has_diverged else None
