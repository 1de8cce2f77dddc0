"""Jobs of several processes."""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxprec.errors import InputError, TrainingError
from jaxprec.hardware.startup import start_devices
from jaxprec.parallel import coordinator


def join_job(
    address: str, processes: int, process_id: int, local_devices: list[int] | None
) -> None:
    """Everything is given, so that JAX asks no scheduler and no cloud for it."""
    if not 0 <= process_id < processes:
        raise InputError(f"--process-id must lie from 0 to {processes - 1}, not {process_id}.")
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal()):
        raise InputError(f"--coordinator must be HOST:PORT, not {address!r}.")
    jax.distributed.initialize(
        address,
        processes,
        process_id,
        local_devices,
        cluster_detection_method="deactivate",
        # JAX would listen on every interface.
        coordinator_bind_address=address if host in ("localhost", "127.0.0.1") else None,
    )
    start_devices()
    if jax.default_backend() == "cpu":
        # As of jax 0.12.1, CPU processes that find their step in the cache hang in its collectives.
        jax.config.update("jax_enable_compilation_cache", False)


def any_process(flag: bool) -> bool:
    """Whether any process has it set. All must call this, and each waits for the others."""
    if jax.process_count() == 1:
        return flag
    return bool(multihost_utils.process_allgather(np.array(flag)).any())


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """If one process fails inside, all do, rather than wait for it. All must enter."""
    if coordinator.process_count() == 1:
        yield
        return
    topic, own = coordinator.new_topic(), coordinator.process_id()
    try:
        yield
    except Exception as error:
        # It waits for nobody: the others may be in a collective that it never reached.
        coordinator.put(f"{topic}/{own or 'verdict'}", f"Process {own} cannot go on: {error}")
        raise
    if failure := _judge(topic, None, lambda failures: next(filter(None, failures), None)):
        raise TrainingError(failure)


def require_agreement(values: Mapping[str, Any]) -> None:
    """Raise in every process if any has other `values`, as JSON gives them. All must call this."""
    if coordinator.process_count() > 1:
        texts = {key: json.dumps(x, sort_keys=True, default=str) for key, x in values.items()}
        if differences := _judge(coordinator.new_topic(), texts, _differences):
            raise InputError(
                f"The processes of this job differ: {differences}. Give each the same recipe, "
                "data and versions."
            )


def _judge(topic: str, value: Any, judge: Callable[[Iterator[Any]], Any]) -> Any:
    """What process 0 makes of every process's value."""
    if own := coordinator.process_id():
        coordinator.put(f"{topic}/{own}", value)
        return coordinator.get(f"{topic}/verdict")
    others = (coordinator.get(f"{topic}/{n}") for n in range(1, coordinator.process_count()))
    coordinator.put(f"{topic}/verdict", verdict := judge(itertools.chain([value], others)))
    return verdict


def _differences(of_each: Iterable[Mapping[str, str]]) -> str:
    of_each, found = list(of_each), []
    for key in dict.fromkeys(itertools.chain(*of_each)):
        holders: dict[str, list[str]] = {}
        for process, values in enumerate(of_each):
            holders.setdefault(values.get(key, "not set"), []).append(str(process))
        if len(holders) > 1:
            sides = [
                f"{value} in process{'es' * (len(ids) > 1)} {_some(ids, ', ')}"
                for value, ids in sorted(holders.items(), key=lambda side: -len(side[1]))
            ]
            found.append(f"{key} is {_some(sides, ', but ')}")
    return _some(found, "; ")


def _some(items: list[str], separator: str) -> str:
    return separator.join(items[:6]) + f" and {len(items) - 6} more" * (len(items) > 6)
