"""The training loop. It knows nothing of DNA, text or any model."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh

from jaxprec.convert import apply_policy
from jaxprec.data.files import PathLike
from jaxprec.errors import InputError
from jaxprec.parallel.hosts import is_first_process, wait_for_all
from jaxprec.parallel.mesh import make_mesh
from jaxprec.policy import Policy
from jaxprec.train.checkpoints import Checkpoints
from jaxprec.train.layout import Blueprint
from jaxprec.train.meter import Meter
from jaxprec.train.report import MetricsLog, Progress, say
from jaxprec.train.run_folder import CHECKPOINTS, PROFILE, open_run_folder
from jaxprec.train.state import TrainState
from jaxprec.train.step import Steps
from jaxprec.train.task import Batch, Task


def fit(
    model: nnx.Module | Blueprint,
    task: Task,
    optimizer: optax.GradientTransformation,
    batches: Callable[[int], Batch],
    *,
    steps: int,
    run_dir: PathLike,
    policy: Policy | None = None,
    mesh: Mesh | None = None,
    microbatches: int = 1,
    eval_batches: Sequence[Batch] = (),
    eval_every: int = 1000,
    log_every: int = 10,
    checkpoint_every: int = 1000,
    checkpoint_keep: int = 3,
    max_skipped_steps: int = 10,
    schedule: Callable[[int], Any] | None = None,
    cuda_graphs: Sequence[str] | None = None,
    distributed_optimizer: bool = False,
    xla_options: Mapping[str, Any] | None = None,
    flops_per_step: float | None = None,
    profile_steps: tuple[int, int] | None = None,
    save: bool = True,
) -> list[dict[str, float]]:
    """Train `model` in place up to step `steps`, resuming from `run_dir` if it has a checkpoint.

    The last step is always logged, evaluated and saved. Any `..._every` may be 0 for only then.

    Args:
      batches: The batch for a step, counted from 0. Resuming is exact if it is pure. In a job of
        several processes, each gives its own equal share of the rows, here and in `eval_batches`.
      policy: Applied to the model, and gives the gradients' dtype. None leaves the model as it is,
        with FP32 gradients. The moments' dtype is the optimizer's own.
      mesh: From `make_mesh`. None splits each batch over all devices.
      checkpoint_keep: How many of the newest checkpoints to keep, besides the one with the lowest
        held-out loss.
      max_skipped_steps: A step whose loss or gradient is not finite changes nothing. This many in
        a row raise an error.
      schedule: The optimizer's learning rate for an update, to be logged.
      cuda_graphs: The kinds of operation to capture. None leaves that to XLA.
      distributed_optimizer: Cut FP32 parameters and the optimizer's state over `data` as well.
      xla_options: The step's `compiler_options`.
      flops_per_step: The model's, to log `tflops_per_device`.
      profile_steps: The first and the last step of a profiler trace, kept in `run_dir/profile`.
      save: False writes no checkpoint at all.

    Returns:
      The records that this call added to `metrics.jsonl`.
    """
    _check_at_least(1, steps=steps, microbatches=microbatches, checkpoint_keep=checkpoint_keep)
    _check_at_least(1, max_skipped_steps=max_skipped_steps)
    _check_at_least(
        0, eval_every=eval_every, log_every=log_every, checkpoint_every=checkpoint_every
    )
    if profile_steps and not 1 <= profile_steps[0] <= profile_steps[1]:
        raise InputError(f"profile_steps must be a first and a last step, not {profile_steps}.")
    module = model.model if isinstance(model, Blueprint) else model
    if policy is not None:
        apply_policy(module, policy)
    grad_dtype = jnp.float32 if policy is None else policy.grad_dtype
    mesh = make_mesh() if mesh is None else mesh
    compiled = Steps(
        module,
        task,
        optimizer,
        mesh,
        grad_dtype=grad_dtype,
        microbatches=microbatches,
        cuda_graphs=cuda_graphs,
        distributed_optimizer=distributed_optimizer,
        xla_options=xla_options,
    )
    first_batch = compiled.place(batches(0))
    say("\n".join(compiled.layout.remarks()))

    def give_back(state: TrainState) -> None:
        if module is model:
            nnx.update(module, compiled.unpadded(state.params), state.variables)

    def due(step: int, every: int) -> bool:
        return step == steps or (every > 0 and step % every == 0)

    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(open_run_folder(run_dir))
        wait_for_all("the run folder")
        checkpoints = Checkpoints(folder / CHECKPOINTS, checkpoint_keep, compiled.layout.trim)
        stack.callback(checkpoints.close)
        start = checkpoints.latest_step or 0
        state = checkpoints.restore(compiled.abstract_state) if start else compiled.start(model)
        # Each step donates the arrays before it, so the model must always get the newest back.
        stack.callback(lambda: give_back(state))
        give_back(state)
        if start >= steps:
            say(f"{folder} is already at step {start}; ask for more steps to go on")
            return []
        say(f"resuming from step {start}" if start else f"starting a run in {folder}")

        # Compile first, so that it counts in no step's time.
        compiled.trace(state, first_batch).lower().compile()
        evaluate = _evaluator(compiled, task, eval_batches)
        log = None
        if is_first_process():
            log = stack.enter_context(contextlib.closing(MetricsLog(folder, start)))
        profiler = stack.enter_context(contextlib.ExitStack())
        progress = stack.enter_context(contextlib.closing(Progress(start, steps)))
        prefetched = stack.enter_context(contextlib.closing(_prefetch(batches, start, steps)))
        meter, records = Meter(max_skipped_steps, mesh, flops_per_step), []

        for step, batch in enumerate(prefetched, start + 1):
            if profile_steps and step == max(profile_steps[0], start + 1) <= profile_steps[1]:
                meter.wait()
                with meter.paused():
                    profiler.enter_context(jax.profiler.trace(folder / PROFILE))
            with jax.profiler.StepTraceAnnotation("train", step_num=step):
                state, metrics = compiled.train(state, compiled.place(batch))
            meter.add(step, metrics)
            if profile_steps and step == profile_steps[1]:
                meter.wait()
                with meter.paused():
                    profiler.close()
            progress.advance()
            evaluating = len(eval_batches) > 0 and due(step, eval_every)
            logging, saving = evaluating or due(step, log_every), due(step, checkpoint_every)
            if not (logging or saving):
                continue
            meter.wait()
            eval_loss = None
            if logging:
                record = meter.record()
                if schedule is not None:
                    updates_before = max(step - 1 - int(record["skipped_steps"]), 0)
                    record["learning_rate"] = float(schedule(updates_before))
                if evaluating:
                    with meter.paused():
                        record |= evaluate(state)
                    eval_loss = record["eval_loss"]
                record = _with_roots(record)
                if log is not None:
                    log.write(record)
                progress.show(record, (steps - step) * record["seconds_per_step"])
                records.append(record)
            if save and (saving or checkpoints.is_best(eval_loss)):
                checkpoints.save(step, state, eval_loss)
        return records


def _check_at_least(least: int, **values: int) -> None:
    for name, value in values.items():
        if value < least:
            raise InputError(f"{name} must be {least} or more, not {value}.")


def _prefetch(batches: Callable[[int], Batch], start: int, stop: int) -> Any:
    ahead = grain.ReadOptions(num_threads=1, prefetch_buffer_size=4)
    return iter(grain.MapDataset.range(start, stop).map(batches).to_iter_dataset(ahead))


def _with_roots(record: dict[str, float]) -> dict[str, float]:
    return dict(
        (f"{name[:-4]}_rmse", abs(value) ** 0.5) if name.endswith("_mse") else (name, value)
        for name, value in record.items()
    )


def _evaluator(
    compiled: Steps, task: Task, batches: Sequence[Batch]
) -> Callable[[TrainState], dict[str, float]]:
    """The scalars of all held-out batches, as if they were one."""

    def placed() -> Iterator[Batch]:
        return (compiled.place(batches[index]) for index in range(len(batches)))

    each = list(map(jax.jit(task.counts), placed()))
    if not each:
        return lambda state: {}
    # As floats, since a held-out set can pass 2^31 tokens.
    counts = jax.tree.map(lambda *parts: np.float32(sum(map(float, parts))), *each)
    if empty := [name for name, count in counts.items() if not count]:
        say(f"warning: the held-out data has no {' or '.join(empty)}")

    def evaluate(state: TrainState) -> dict[str, float]:
        shares = [jax.device_get(compiled.evaluate(state, batch, counts)) for batch in placed()]
        return {f"eval_{name}": sum(float(share[name]) for share in shares) for name in shares[0]}

    return evaluate
