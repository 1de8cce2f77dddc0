"""Kinds of data from outside the package: examples/own_data.py, and the least that will do."""

import json
from pathlib import Path

import numpy as np
import pytest

from jaxprec.errors import InputError
from jaxprec.recipe.build import Experiment
from jaxprec.recipe.load import load_recipe
from jaxprec.train import make_mesh
from support import ROOT
from support.cli import command
from support.training import read_metrics

pytestmark = pytest.mark.whole_steps

EXAMPLE = "examples/own_data.yaml", "data.path=table.csv", "mesh.data=1", "mesh.fsdp=2"
LEAST = """
import numpy as np
from jaxprec import data

class Counting(data.Dataset):
    fingerprint = "counting"

    def __init__(self, *, length: int = 16, batch_size):
        self.shape = batch_size, length

    def train_batch(self, step):
        ids = np.random.default_rng(step).integers(9, size=self.shape)
        return {"input_ids": ids, "segment_ids": np.ones_like(ids), "labels": ids + 1}

class Unhashed(Counting):
    fingerprint = None

class Unsized(Counting):
    def __init__(self): ...

class Shouting(data.SequenceData):
    def train_batch(self, step):
        return super().train_batch(step) | {"weights": np.ones(self.batch_size)}

class Forwarding(data.SequenceData):
    def __init__(self, options: data.SequenceOptions, *, batch_size, **others):
        super().__init__(options, batch_size=batch_size, **others)

class Unrelated: ...
"""


@pytest.fixture(autouse=True)
def _files(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "least.py").write_text(LEAST)
    write_table(seed=0)


def write_table(seed):
    x = np.random.default_rng(seed).normal(size=(500, 3))
    np.savetxt("table.csv", np.c_[x, x @ [1, -2, 0.5]], delimiter=",", header="a,b,c,y")


def printed_json(*arguments):
    output = command(*arguments, "--json")
    return json.JSONDecoder().raw_decode(output, output.index("{"))[0]


@pytest.mark.slow
def test_it_resumes_exactly_but_not_on_other_data():
    def losses(run):
        return [(r["loss"], r.get("eval_loss")) for r in read_metrics(Path(run))]

    train = "train", *EXAMPLE, "eval.every=30"
    command(*train, "train.steps=60", "run_dir=whole")
    command(*train, "train.steps=30", "run_dir=halves")
    assert "resuming from step 30" in command("train", "halves/recipe.yaml", "train.steps=60")
    assert losses("halves") == losses("whole")
    assert load_recipe("whole/recipe.yaml").model.features == 3
    write_table(seed=1)
    output = command("train", "halves/recipe.yaml", "train.steps=90", succeeds=False)
    assert "table.csv is not the data that it was trained on" in output


def test_it_learns_from_a_recipe():
    command("train", *EXAMPLE, "train.steps=60", "precision.preset=fp32")
    # The targets' variance is 5.25.
    assert read_metrics(Path("runs/own_data"))[-1]["eval_loss"] < 0.1


def test_audit_sees_its_step():
    assert printed_json("audit", *EXAMPLE)["findings"] == []
    assert "narrow-update" in command(
        "audit", *EXAMPLE, "optimizer.rounding=nearest", succeeds=False
    )


def test_plan_goes_by_its_first_batch(monkeypatch):
    monkeypatch.setattr("jaxprec.hardware.startup.has_cuda_plugin", lambda: False)
    plan = printed_json("plan", *EXAMPLE)
    assert (plan["parameters"], plan["tokens_per_step"]) == (3 * 32 + 32 + 32 + 1, 48)
    assert plan["model_flops_per_step"] == 3 * 2 * 48 * (3 * 32 + 32)


@pytest.mark.slow
def test_the_least_dataset_trains_a_built_in_model():
    Path("mine.yaml").write_text("extends: quickstart\ndata: {name: 'least.py:Counting'}")
    small = "precision.preset=fp32", "model.num_layers=1", "mesh.data=1", "optimizer.warmup_steps=0"
    command("train", "mine.yaml", *small, "train.steps=40")
    assert read_metrics(Path("runs/mine"))[-1]["loss"] < np.log(9) / 2


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ("name: 'least.py:Counting', lenght: 4", "Did you mean 'data.length'"),
        ("name: 'least.py:Counting', length: a", "data.length cannot be 'a'"),
        ("name: 'least.py:Unhashed'", "needs a `fingerprint`"),
        ("name: 'least.py:Unsized'", "must take the argument `batch_size`"),
        ("name: 'least.py:Unrelated'", "must name a subclass of Dataset"),
        ("name: atom", "Did you mean 'atoms'"),
        ("name: atoms, path: a.xyz", "all for atoms"),
        ("name: 'examples/own_data.py:Table'", "add data.path=VALUE"),
        ("name: 'examples/own_data.py:Table', path: table.csv", "causal_lm reads 'segment_ids'"),
    ],
)
def test_a_mistake_is_named(section, message):
    assert message in command("train", "quickstart", f"data={{{section}}}", succeeds=False)


def test_processes_take_their_shards_or_are_refused():
    experiment, mesh = Experiment(load_recipe(EXAMPLE[0], EXAMPLE[1:])), make_mesh()
    whole, *halves = (
        experiment.open_data(mesh, shard).train_batch(3)["x"] for shard in [(0, 1), (0, 2), (1, 2)]
    )
    np.testing.assert_array_equal(np.concatenate(halves), whole)
    least = Experiment(load_recipe("quickstart", ["data={name: 'least.py:Counting'}"]))
    with pytest.raises(InputError, match="must take the argument `share`"):
        least.open_data(mesh, (0, 2))


def test_a_subclass_keeps_the_recipes_keys_but_not_the_mock():
    recipe = load_recipe("quickstart", ["data.name=least.py:Shouting"])
    _, data = Experiment(recipe).for_tracing(make_mesh())
    batch = data.batch_shapes()
    assert (batch["weights"].shape, batch["labels"].shape) == ((8,), (8, 96))


def test_a_subclass_gets_the_arguments_that_it_forwards():
    recipes = [
        load_recipe("esm2-tiny", ["seed=3", *x]) for x in ([], ["data.name=least.py:Forwarding"])
    ]
    ours, theirs = (Experiment(x).open_data(make_mesh()).train_batch(0) for x in recipes)
    np.testing.assert_equal(theirs, ours)


def test_extends_keeps_the_data_keys_of_the_same_kind_only():
    for name, keys in [("sequences", {"path", "seq_len"}), ("least.py:Counting", set())]:
        Path("mine.yaml").write_text(f"extends: quickstart\ndata: {{name: '{name}'}}")
        assert load_recipe("mine.yaml").data.model_extra.keys() & {"path", "seq_len"} == keys
