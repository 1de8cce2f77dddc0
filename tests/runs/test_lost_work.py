"""Nothing that a run has saved, or could have saved, is lost."""

import errno
import fcntl
import io
import os
import pathlib
import shutil
import signal
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

from jaxprec.errors import InputError, TrainingError
from jaxprec.runs.run_folder import saved_steps
from jaxprec.train import CausalLM, Task, fit, make_mesh
from support.bigram import Bigram, batch, contents, train
from support.shared_steps import fit_sharing_steps
from support.training import read_metrics

pytestmark = pytest.mark.whole_steps


def stored(run, step):
    return ocp.StandardCheckpointer().restore(run / "checkpoints" / str(step))


# Two steps down on one batch, and then up.
HELD_OUT = {
    "batches": lambda step: batch(0),
    "optimizer": optax.sgd(lambda count: jnp.where(count < 2, 1.0, -0.1)),
    "eval_batches": [batch(0)],
    "eval_every": 1,
    "checkpoint_keep": 1,
}


@pytest.fixture(scope="module")
def best_at_2(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("best"), 4, **HELD_OUT)
    assert saved_steps(folder) == [2, 4]
    return folder


@pytest.fixture
def run(best_at_2, tmp_path):
    return shutil.copytree(best_at_2, tmp_path / "run")


@pytest.mark.parametrize("name", ["exp[1]", "[old] project/run", "a**b", "a\\b", "gs:/run"])
def test_a_path_that_orbax_would_misread_is_refused_at_once(tmp_path, name):
    with pytest.raises(InputError, match="for a pattern or an address"):
        train(tmp_path / name, 2)
    assert not any(tmp_path.iterdir())


def test_other_odd_names_save_and_resume(tmp_path, capsys):
    for steps in (1, 2):
        train(tmp_path / "50% of a[b #1 é*?", steps)
    assert "resuming from step 1" in capsys.readouterr().err


def test_nothing_is_deleted_for_a_checkpoint_that_does_not_read_back(run, monkeypatch):
    finalize = ocp.StandardCheckpointHandler.finalize

    def losing_data(self, folder):
        finalize(self, folder)
        largest = max(pathlib.Path(folder).rglob("d/*"), key=lambda path: path.stat().st_size)
        largest.write_bytes(bytes(largest.stat().st_size))

    monkeypatch.setattr(ocp.StandardCheckpointHandler, "finalize", losing_data)
    with pytest.raises(TrainingError, match=r"checkpoints/6 .* It has just been written"):
        train(run, 6, **HELD_OUT)
    assert saved_steps(run)[:2] == [2, 4]


@pytest.mark.parametrize(
    "name", ["2/_CHECKPOINT_METADATA", "4/_METADATA", "4/manifest.ocdbt", "checkpoints", "run.json"]
)
def test_an_io_error_stops_a_resume_and_touches_nothing(run, monkeypatch, name):
    def failing(real):
        def call(path, *args, **options):
            if str(path).endswith(name):
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            return real(path, *args, **options)

        return call

    before = contents(run)
    with monkeypatch.context() as patch:
        for owner, function in [(io, "open"), (os, "listdir"), (os, "scandir")]:
            patch.setattr(owner, function, failing(getattr(owner, function)))
        with pytest.raises(InputError, match="cannot be read now: Input/output error"):
            train(run, 6, **HELD_OUT)
    assert contents(run) == before


def test_a_checkpoint_whose_loss_cannot_be_told_is_never_deleted(run):
    (run / "checkpoints/2/_CHECKPOINT_METADATA").write_text("")
    train(run, 6, **HELD_OUT)
    assert 2 in saved_steps(run)


def test_what_an_earlier_setting_kept_stays(tmp_path):
    train(tmp_path, 4, checkpoint_every=1, checkpoint_keep=100)
    before = contents(tmp_path)
    train(tmp_path, 4, checkpoint_keep=1)
    train(tmp_path, 2, checkpoint_keep=1)
    assert contents(tmp_path) == before
    train(tmp_path, 7, checkpoint_every=1, checkpoint_keep=1)
    assert saved_steps(tmp_path) == [1, 2, 3, 4, 7]


def signalling_at(moment, number, batches=batch):
    def signalling(step):
        if step == moment:
            os.kill(os.getpid(), number)
        return batches(step)

    return signalling


@pytest.mark.parametrize("stderr", ["a broken pipe", None])
def test_ctrl_c_saves_though_nobody_reads_the_messages(tmp_path, monkeypatch, stderr):
    if stderr:
        reader, writer = os.pipe()
        os.close(reader)
        stderr = os.fdopen(writer, "w", buffering=1)
    monkeypatch.setattr(sys, "stderr", stderr)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            train(tmp_path, batches=signalling_at(8, signal.SIGINT))
    finally:
        signal.signal(signal.SIGINT, before)
    assert saved_steps(tmp_path) == [read_metrics(tmp_path)[-1]["step"]]
    if stderr:
        stderr.close()  # Python does so as it exits, and must not fail then.


def test_a_log_that_cannot_be_written_costs_no_step(tmp_path):
    def breaking_the_log(step):
        if step == 8:
            shutil.rmtree(tmp_path / "tensorboard")
        return batch(step)

    with pytest.raises(TrainingError, match=r"tensorboard/.* cannot be written"):
        train(tmp_path, batches=breaking_the_log)
    assert saved_steps(tmp_path) == [read_metrics(tmp_path)[-1]["step"]]


def test_data_that_cannot_be_read_costs_no_step(tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, batches=lambda step: batch(step + 0 // (step - 7)))
    assert saved_steps(tmp_path) == [7]


class Signalling(list):
    """Held-out batches. Pass 0 over them counts the labels, and pass 1 is step 0's evaluation."""

    def __init__(self, in_pass):
        super().__init__(map(batch, range(50)))
        self.reads, self._at = 0, in_pass * len(self) + 3

    def __getitem__(self, index):
        self.reads += 1
        if self.reads == self._at:
            os.kill(os.getpid(), signal.SIGTERM)
        return super().__getitem__(index)


def test_a_signal_interrupts_the_evaluation_at_step_0(tmp_path):
    with pytest.raises(SystemExit, match="143"):
        train(tmp_path, 3, eval_batches=(held_out := Signalling(in_pass=1)))
    assert held_out.reads < 55
    assert saved_steps(tmp_path) == [1]


def test_a_signal_interrupts_an_evaluation_and_the_next_command_completes_it(tmp_path):
    held_out = Signalling(in_pass=2)
    with pytest.raises(SystemExit, match="143"):
        train(tmp_path / "cut", 3, eval_batches=held_out)
    assert held_out.reads < 105
    assert saved_steps(tmp_path / "cut") == [3]
    assert "eval_loss" not in read_metrics(tmp_path / "cut")[-1]
    for name in ("cut", "whole"):
        train(tmp_path / name, 3, eval_batches=held_out)
    cut, whole = (read_metrics(tmp_path / name) for name in ("cut", "whole"))
    assert (len(cut), cut[-1]["eval_loss"]) == (3, whole[-1]["eval_loss"])


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_flock_is_refused(tmp_path, monkeypatch, code):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)
    with pytest.raises(InputError, match="without flock"):
        train(tmp_path, 1)


def test_swapped_rows_are_damage(run, capsys):
    where, arrays = run / "checkpoints" / "4", jax.device_get(stored(run, 4))
    metadata = (where / "_CHECKPOINT_METADATA").read_bytes()
    arrays["params"]["table"] = arrays["params"]["table"][[1, 0, *range(2, 64)]]
    with ocp.StandardCheckpointer() as writer:
        writer.save(where, jax.device_put(arrays), force=True)
    (where / "_CHECKPOINT_METADATA").write_bytes(metadata)
    train(run, 5, **HELD_OUT)
    assert "params/table fails its checksum" in capsys.readouterr().err


class Parabola(Task):
    """A learning rate above 1 makes the weight grow without bound."""

    def __init__(self, weight):
        self.weight = weight

    def counts(self, batch):
        return {}

    def loss(self, model, batch, counts):
        return self.weight * jnp.square(model.weight[...] - batch["y"]).mean(), {}


def descend(run_dir, steps, rate, bad=(), weight=1, **options):
    def batches(step):
        return {"y": np.full(1, np.nan if step in bad else 0, np.float32)}

    model = nnx.Dict(weight=nnx.Param(jnp.ones(1)))
    options |= {"steps": steps, "run_dir": run_dir, "mesh": make_mesh(data=1), "log_every": 1}
    optimizer = optax.sgd(rate if callable(rate) else lambda _: rate)
    task = Parabola(weight)
    return fit_sharing_steps((Parabola, rate, weight), model, task, optimizer, batches, **options)


@pytest.mark.parametrize("rate", [1e2, 1e30], ids=["slowly", "in one step"])
@pytest.mark.parametrize(
    ("every", "good"), [pytest.param(2, 2, marks=pytest.mark.slow), (3, 3), (4, 0)]
)
def test_after_a_divergence_a_lower_learning_rate_goes_on_from_before_it(
    tmp_path, rate, every, good
):
    def too_high_at_step_4(count):
        return jnp.where(count < 3, 0.1, rate)

    then = f"goes on from step {good}" if good else "starts again"
    with pytest.raises(TrainingError, match=f"Lower the learning rate.* {then}"):
        descend(tmp_path, 30, too_high_at_step_4, checkpoint_every=every, checkpoint_keep=1)
    records = descend(tmp_path, 30, 0.1, checkpoint_keep=1)
    assert records[0]["step"] == good + 1
    assert records[-1]["loss"] == pytest.approx(0.8 ** (2 * 29), rel=1e-4)


@pytest.mark.parametrize("stops", [[], [5, 7]])
def test_a_resumed_run_judges_a_divergence_as_an_unbroken_one_does(tmp_path, stops):
    """From step 4 the loss grows fourfold a step: 0.26, 1.05, 4.2, and 16.8 times its first."""

    def too_high_at_step_4(count):
        return jnp.where(count < 3, 0.1, jnp.where(count < 7, 1.5, 1e10))

    options = {"checkpoint_every": 1, "checkpoint_keep": 1}
    for steps in stops:
        descend(tmp_path, steps, too_high_at_step_4, **options)
    with pytest.raises(TrainingError, match="goes on from step 5"):
        descend(tmp_path, 12, too_high_at_step_4, **options)


def test_a_loss_with_another_weight_is_no_divergence(tmp_path):
    descend(tmp_path, 2, 0.1)
    with pytest.raises(TrainingError, match="goes on from step 4"):
        descend(tmp_path, 30, 1e-4, bad=range(4, 30), weight=1000)


def test_bad_batches_cost_none_of_the_steps_before_them(tmp_path):
    with pytest.raises(TrainingError, match="goes on from step 5"):
        descend(tmp_path / "run", 30, 0.1, bad=range(5, 30), checkpoint_every=4)
    again = descend(tmp_path / "run", 8, 0.1)
    assert [r["loss"] for r in again] == [r["loss"] for r in descend(tmp_path / "b", 8, 0.1)[5:]]


def test_the_last_checkpoint_before_a_skipped_step_stays(tmp_path):
    descend(tmp_path, 8, 0.1, bad=[2], checkpoint_every=2, checkpoint_keep=1)
    assert saved_steps(tmp_path) == [2, 8]


@pytest.mark.parametrize(("steps", "rate", "bad"), [(5, 5e4, ()), (4, 0.1, (2, 3))])
def test_a_run_that_ends_before_it_gets_past_skipped_steps_has_failed(tmp_path, steps, rate, bad):
    with pytest.raises(TrainingError, match="not finite"):
        descend(tmp_path, steps, rate, bad)
    assert steps not in saved_steps(tmp_path)


def test_an_update_that_is_not_finite_is_never_stored(run):
    before = contents(run / "checkpoints")
    with pytest.raises(TrainingError, match=r"for 4 steps in a row.* goes on from step 4"):
        train(run, 8, optimizer=optax.sgd(lambda count: np.inf))
    assert contents(run / "checkpoints") == before


def test_weights_that_are_not_finite_from_the_start_are_refused(tmp_path):
    model = Bigram()
    model.table[...] = jnp.full((64, 64), np.nan)
    with pytest.raises(TrainingError, match="params/table is not finite"):
        fit(
            model,
            CausalLM(),
            optax.sgd(1),
            batch,
            steps=1,
            run_dir=tmp_path,
            mesh=make_mesh(data=1),
        )


def test_a_loss_over_no_labels_is_null_and_never_the_best(tmp_path):
    unlabelled = batch(0) | {"labels": np.full((2, 8), -100, np.int32)}
    options = {"eval_batches": [unlabelled], "eval_every": 1}
    train(tmp_path, 3, lambda step: unlabelled if step == 1 else batch(step), **options)
    records = read_metrics(tmp_path)
    assert [record["loss"] is None for record in records] == [False, True, False]
    assert [record["eval_loss"] for record in records] == [None] * 3
    assert saved_steps(tmp_path) == [3]
