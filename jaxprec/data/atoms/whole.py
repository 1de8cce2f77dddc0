"""Every frame of a file once, for `jaxprec eval`."""

import functools
from collections.abc import Mapping
from typing import Any

from jaxprec.data.atoms.dataset import AtomsData
from jaxprec.data.atoms.graphs import to_graph
from jaxprec.data.atoms.options import AtomsOptions
from jaxprec.data.dataset import Shard, own_rows


class WholeAtoms(AtomsData):
    """Its `eval_batches` are the whole file, with energies less those of the `model`'s elements."""

    def __init__(
        self,
        options: AtomsOptions,
        *,
        batch_size: int,
        rows: int,
        share: Shard,
        model: Mapping[str, Any],
    ):
        self._options, self.batch_size, self._rows = options, batch_size, rows
        self._own = own_rows(rows, share)
        self._frames = frames = self._read(options.path)
        self._held_out = range(len(frames))
        self._train = list(self._held_out)
        self._graph = functools.lru_cache(4 * batch_size)(
            lambda index: to_graph(frames[index].atoms, options.cutoff, frames[index].where)
        )
        self._has_forces = any(frame.forces is not None for frame in frames)
        # Of what this works out, only the sizes of a batch are kept.
        self._calibrate()
        self.keep_model_options(model)
