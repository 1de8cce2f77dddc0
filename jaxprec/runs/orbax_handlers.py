"""Orbax's standard handler, with a bound on the bytes in flight. Its private API is used here only.

The standard handler has no such option for saving. Its name is stored in a checkpoint, so it stays,
and the handler inside it is replaced.
"""

import logging
from typing import Any

import jax
import orbax.checkpoint as ocp
from orbax.checkpoint._src.metadata import array_metadata_store
from orbax.checkpoint._src.serialization import types

from jaxprec.runs.checkpoint_budget import Budget


class _InBatches(types.DefaultSerializationStatusCallback):
    """Orbax ignores its limit for every array that has the default priority."""

    def key_priority(self, _: Any) -> types.TransferPriority:
        return types.TransferPriority.ASYNCHRONOUS_DEPRIORITIZED


def _is_news(record: logging.LogRecord) -> bool:
    """When one write fails, orbax abandons the others, and each logs the same error once freed."""
    message = record.getMessage()
    return not ("exception was never retrieved" in message and "orbax" in message)


def writer(budget: Budget) -> ocp.AsyncCheckpointer:
    """Unless `budget.in_background`, the arrays must stay as they are until it has finished."""
    # It stays, since they may be freed long after the run has raised that error in a sentence.
    logging.getLogger("asyncio").addFilter(_is_news)
    handler = ocp.StandardCheckpointHandler()
    if not budget.in_background:
        arrays = ocp.type_handlers.ArrayHandler(
            array_metadata_store=array_metadata_store.Store(), callback=_InBatches()
        )
        handler._impl = ocp.PyTreeCheckpointHandler(
            save_device_host_concurrent_gb=budget.batch / 1e9,
            type_handler_registry=ocp.type_handlers.create_type_handler_registry(
                (jax.Array, arrays)
            ),
            # Otherwise JAX keeps each shard's copy on the host for as long as the array lives.
            enable_pinned_host_transfer=True,
        )
    return ocp.AsyncCheckpointer(handler, timeout_secs=budget.seconds)
