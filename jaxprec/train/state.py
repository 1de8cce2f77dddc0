"""Everything that a step changes and a checkpoint holds."""

from jaxprec.runs.state import TrainState

__all__ = ["TrainState"]
