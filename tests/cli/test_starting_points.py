"""What `init_from` adapts to a recipe, and what an export then says of the run."""

import json
import re
import shlex
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import tokenizers
from flax import nnx
from safetensors.numpy import load_file

from jaxprec import models
from jaxprec.data.tokenizers import ByteTokenizer
from jaxprec.inference.saved import SavedStep
from jaxprec.models.hf.load import Checkpoint
from jaxprec.recipe.load import load_recipe
from support import ROOT
from support.checkpoints import read_config
from support.cli import command
from support.training import randomised, read_metrics, tiny_deepseek, tiny_nemotron

SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_layers": 1, "num_heads": 2}
QUICK = ["precision.preset=fp32", "mesh.data=1", "train.batch_size=2", "eval.batches=1"]
QUICK += ["log.every=1", "optimizer.warmup_steps=1"]


def save_llama(length=32):
    model = randomised(models.Llama, models.LlamaConfig(**SIZES), "fp32")
    models.save_pretrained(model, "start", tokenizer=ByteTokenizer())
    config = read_config(Path("start")) | {"max_position_embeddings": length}
    Path("start/config.json").write_text(json.dumps(config))


@pytest.mark.slow
@pytest.mark.whole_steps
def test_an_export_has_the_longest_length_and_the_case_that_its_weights_were_trained_on():
    save_llama()
    bases = "".join(np.random.default_rng(0).choice(list("acgt"), 4000))
    Path("genome.fa").write_text(f">g\n{bases}\n")
    train = ["train", "quickstart", *QUICK, "init_from=start", "data.path=genome.fa", "run_dir=run"]
    command(*train, "data.seq_len=16", "train.steps=1")
    command(*train, "data.seq_len=64", "train.steps=2")
    command(*train, "data.seq_len=16", "train.steps=3")
    for step, length in [(1, 32), (2, 64), (3, 64)]:
        command("export", "run", step, "--step", step)
        assert read_config(Path(str(step)))["max_position_embeddings"] == length
    card = Path("3/README.md").read_text()
    assert "| 1 | data.seq_len | 16 | 64 |" in card
    assert "| 2 | data.seq_len | 64 | 16 |" in card
    assert "data.seq_len" not in Path("1/README.md").read_text()
    assert read_config(Path("3"))["jaxprec_letter_case"] == "lower"

    Path("in.fa").write_text(f">a\n{bases[:60]}\n>a\n{bases[:60].upper()}\n")
    _, lower, upper = command("score", "3", "in.fa").splitlines()
    assert lower == upper
    assert lower.split()[1:4] == ["60", "60", "1"]


@pytest.mark.slow
@pytest.mark.whole_steps
def test_a_pad_token_with_no_embedding_gets_one():
    save_llama()
    theirs = tokenizers.Tokenizer.from_file("start/tokenizer.json")
    theirs.add_special_tokens(["<pad>"])
    theirs.save("start/tokenizer.json")
    config = json.loads(Path("start/tokenizer_config.json").read_text()) | {"pad_token": "<pad>"}
    Path("start/tokenizer_config.json").write_text(json.dumps(config))
    lines = (json.dumps({"text": f"{n} is not <pad>"}) for n in range(40))
    Path("text.jsonl").write_text("\n".join(lines))
    data = ["data.path=text.jsonl", "data.seq_len=16", "data.pack=false"]
    command("train", "text-tiny", *QUICK, *data, "init_from=start", "train.steps=1", "run_dir=run")
    assert 4 < read_metrics(Path("run"))[0]["loss"] < 7
    # The first step's learning rate is 0.
    command("export", "run", "out")
    before, after = (load_file(f"{folder}/model.safetensors") for folder in ("start", "out"))
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        np.testing.assert_allclose(after[name], [*before[name], before[name].mean(0)], atol=1e-6)


@pytest.mark.parametrize(
    ("build", "stored", "asked", "depth"),
    [
        (tiny_nemotron, 1, 3, 3),
        (tiny_nemotron, 1, 0, 0),
        (tiny_deepseek, 2, 1, 1),
        (tiny_deepseek, 1, 2, 1),
    ],
)
def test_the_recipe_sets_the_depth_that_the_stored_predictors_can_serve(
    build, stored, asked, depth
):
    original = build(mtp_depth=stored)
    models.save_pretrained(original, "start")
    overrides = [f"model.mtp_depth={asked}"]
    recipe = load_recipe("nemotron-h-tiny", overrides)
    checkpoint = Checkpoint("start")
    assert checkpoint.architecture_for(recipe.model.mtp_depth)["mtp_depth"] == depth
    model = nnx.eval_shape(lambda: type(original)(checkpoint.config, rngs=nnx.Rngs(0)))
    params, _ = checkpoint.read(model, None)
    if depth:
        kernel = original.mtp[0].merge.kernel[...]
        np.testing.assert_array_equal(params["mtp"][0]["merge"]["kernel"], kernel)


@pytest.mark.exhaustive
@pytest.mark.whole_steps
def test_the_advice_for_starting_from_a_force_fields_run_works():
    frame = (
        "2\nProperties=species:S:1:pos:R:3:forces:R:3 energy={0}\nH 0 0 0 1 0 0\nH {0} 0 0 -1 0 0\n"
    )
    Path("dimers.xyz").write_text("".join(frame.format(0.7 + n / 20) for n in range(20)))
    small = ["model.channels=[2]", "model.num_layers=1", "data.path=dimers.xyz", "train.steps=1"]
    train = ["train", "tpconv-tiny", *QUICK, *small]
    command(*train, "run_dir=first")
    shutil.move("first", "my run")
    advice = command(*train, "init_from=my run", "run_dir=second", succeeds=False)
    assert "export" not in advice
    words = shlex.split(re.search("jaxprec (train .*)", advice)[1].replace("=N", "=2"))
    command(*words)
    assert read_metrics(Path("my run"))[-1]["step"] == 2


@pytest.fixture
def old_run(tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/run-format-1", tmp_path, dirs_exist_ok=True)


def test_the_advice_for_starting_from_a_language_models_run_works(old_run):
    shutil.move("run", "my run")
    advice = command("train", "quickstart", "init_from=my run", succeeds=False)
    command(*shlex.split(re.search("jaxprec (export .*)", advice)[1]))
    assert Checkpoint("OUT").config.hidden_size == 8


@pytest.mark.parametrize("arguments", [["export", "run", "out"], ["score", "run", "genome.fa"]])
def test_a_step_whose_weights_are_not_finite_is_refused(old_run, monkeypatch, arguments):
    load = SavedStep.load

    def diverged(*arguments):
        model = load(*arguments)
        nnx.update(model, jax.tree.map(lambda x: np.full_like(x, np.nan), nnx.state(model)))
        return model

    monkeypatch.setattr(SavedStep, "load", diverged)
    assert "holds NaN or infinity" in command(*arguments, succeeds=False)
    assert not Path("out").exists()
