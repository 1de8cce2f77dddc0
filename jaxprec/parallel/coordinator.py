"""The key-value store of JAX's coordinator, for which JAX has no public API.

Unlike a collective, it needs no device, takes values of any size, and waits for as long as it must.
"""

import itertools
import json
from typing import Any

from jax._src import distributed

_STATE: Any = distributed.global_state
_FOR_EVER_MS = 2**31 - 1
_TOPICS = itertools.count()


def process_id() -> int:
    return _STATE.process_id


def process_count() -> int:
    return 1 if _STATE.client is None else _STATE.num_processes


def host() -> str:
    return str(_STATE.coordinator_address).rpartition(":")[0].strip("[]")


def new_topic() -> str:
    """A prefix for keys. Processes that ask in the same order get the same ones."""
    return f"jaxprec/{next(_TOPICS)}"


def put(key: str, value: Any) -> None:
    _STATE.client.key_value_set(key, json.dumps(value, default=str))


def get(key: str) -> Any:
    """Waits until some process has put it."""
    return json.loads(_STATE.client.blocking_key_value_get(key, _FOR_EVER_MS))
