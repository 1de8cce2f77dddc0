"""Each layer's numerics, and the layer that made a step non-finite.

Programs of their own look at the state and the batch, and change neither. Every step is taken by
the one compiled step, so looking cannot change a loss.
"""
