"""`eval`, `export` and `score`, on runs that `fit` made."""

import json
import math
import shutil

import numpy as np
import optax
import pytest
from flax import nnx
from scipy.special import log_softmax

import jaxprec as jp
from jaxprec import models
from jaxprec.data import SequenceData, SequenceOptions
from jaxprec.ops.rope import YarnScaling
from jaxprec.train import CausalLM, make_mesh
from support import exhaustive, f64
from support.checkpoints import logits_of, read_config
from support.cli import SHORT, command
from support.shared_steps import fit_sharing_steps
from support.training import randomised

pytestmark = [pytest.mark.whole_steps, pytest.mark.slow]

BOS, EOS, LENGTH = 2, 0, 32
TEXTS = ["In the beginning", "naïve café", "and the earth was without form, and void; " * 2, "x"]
SGD = optax.sgd(0.1)
CONFIG = models.LlamaConfig(
    hidden_size=32,
    intermediate_size=np.int64(32),
    num_layers=1,
    num_heads=2,
    num_kv_heads=2,
    rope_scaling=YarnScaling(factor=2.0, original_max_positions=16),
)


def fitted(run_dir, batches, model=None, steps=2):
    model = model or randomised(models.Llama, CONFIG, "fp32")
    options = {"steps": steps, "run_dir": run_dir, "mesh": make_mesh(data=1)}
    policy = jp.Policy.named("fp32")
    fit_sharing_steps(type(model), model, CausalLM(), SGD, batches, policy=policy, **options)
    return model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("script")
    (folder / "texts.jsonl").write_text("".join(f"{json.dumps({'text': t})}\n" for t in TEXTS))
    return folder


@pytest.fixture(scope="module")
def data(folder):
    options = SequenceOptions(path=str(folder / "texts.jsonl"), seq_len=LENGTH)
    return SequenceData(options, batch_size=2)


@pytest.fixture(scope="module")
def model(folder, data):
    return fitted(folder / "run", data.train_batch)


def nats(model, text, *, with_eos=True):
    """Of a document whose windows are each run alone."""
    ids, total = list(text.encode()), 0.0
    for start in range(0, len(ids), LENGTH - 2):
        body = ids[start : start + LENGTH - 2]
        labels = body + [EOS] * (with_eos and start + LENGTH - 2 >= len(ids))
        row = np.array([[BOS, *body] + [EOS] * (LENGTH - 1 - len(body))])
        total -= log_softmax(f64(logits_of(model, row))[0], -1)[range(len(labels)), labels].sum()
    return total


def evaluated(*arguments):
    return json.loads(command("eval", *arguments, "--json").splitlines()[-1])


@pytest.mark.parametrize(
    "keys",
    [
        "mesh.data=1 mesh.fsdp=2 mesh.tensor=2 --batch-size=2",
        exhaustive("mesh.data=1 data.pack=false"),
        exhaustive("mesh.data=8"),
    ],
)
def test_eval_scores_each_token_and_each_eos_once_on_any_mesh(folder, model, keys):
    total, size = sum(nats(model, text) for text in TEXTS), len("".join(TEXTS).encode())
    tokens = size + len(TEXTS)
    assert evaluated(folder / "run", folder / "texts.jsonl", *keys.split()) == pytest.approx(
        {
            "loss": total / tokens,
            "perplexity": math.exp(total / tokens),
            "bits_per_byte": total / size / math.log(2),
            "tokens": tokens,
            "bytes": size,
        },
        rel=1e-5,
    )


def test_an_export_and_the_scores_are_the_trained_models(folder, model, tmp_path):
    command("export", folder / "run", "out")
    ids = np.arange(LENGTH)[None]
    np.testing.assert_array_equal(
        logits_of(models.from_pretrained("out"), ids), logits_of(model, ids)
    )
    assert models.load_tokenizer("out").name == "bytes"
    card = (tmp_path / "out" / "README.md").read_text().splitlines()
    assert {"| Data | texts.jsonl (text) |", "| Training precision | fp32 |"} <= set(card)
    assert "| Steps | 2, each of 2 rows of 32 tokens |" in card

    (tmp_path / "in.fa").write_text(">one\nGATTACA\n")
    row = command("score", folder / "run", "in.fa", "--batch-tokens=32").splitlines()[-1]
    assert float(row.split()[4]) == pytest.approx(-nats(model, "GATTACA", with_eos=False), abs=1e-4)


def test_a_script_with_its_own_batches_needs_its_tokenizer_named(folder, data, tmp_path):
    fitted("own", lambda step: data.train_batch(step))
    for name in ("eval", "score"):
        assert "--tokenizer takes" in command(name, "own", folder / "texts.jsonl", succeeds=False)
    assert "records no tokenizer" in command("export", "own", "bare")
    assert "jaxprec_alphabet" not in read_config(tmp_path / "bare")
    command("export", "own", "whole", "--tokenizer=bytes")
    assert models.load_tokenizer("whole").name == "bytes"


@pytest.mark.exhaustive
def test_a_fine_tuned_model_keeps_its_checkpoints_files_through_a_resume(
    folder, model, data, tmp_path
):
    command("export", folder / "run", "start")
    (tmp_path / "start" / "generation_config.json").write_text('{"top_k": 4}')
    for steps in (1, 2):
        fitted("tuned", lambda step: data.train_batch(step), models.from_pretrained("start"), steps)
    shutil.rmtree("start")
    command("export", "tuned", "out")
    assert (tmp_path / "out" / "generation_config.json").read_text() == '{"top_k": 4}'
    assert models.load_tokenizer("out").name == "bytes"


@pytest.mark.exhaustive
def test_a_subclass_is_not_taken_for_its_base(data):
    class Sharper(models.Llama):
        def __call__(self, *inputs):
            return 2 * super().__call__(*inputs)

    fitted("run", data.train_batch, Sharper(CONFIG, rngs=nnx.Rngs(0)))
    assert "not a subclass" in command("export", "run", "out", succeeds=False)


@pytest.mark.exhaustive
def test_eval_reads_token_ids_as_it_reads_their_text(folder, model, tmp_path):
    np.save("ids.npy", np.concatenate([[*text.encode(), EOS] for text in TEXTS]).astype(np.uint16))
    rows = (json.dumps({"input_ids": list(text.encode())}) for text in TEXTS)
    (tmp_path / "ids.jsonl").write_text("\n".join(rows))
    expected = evaluated(folder / "run", folder / "texts.jsonl", "mesh.data=1")
    for name in ("ids.npy", "ids.jsonl"):
        assert evaluated(folder / "run", name, "mesh.data=1") == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nothing.txt", "nothing.txt does not exist"),
        ("{texts} mesh.fdsp=2", "Did you mean 'mesh.fsdp'"),
        ("{texts} data.feild=text", "Did you mean 'data.field'"),
        ("{texts} data.overlap=4", "count some tokens twice"),
        ("{texts} --step=7", "Choose from: last, best, 2"),
        ("{texts} --tokenizer=protein", "was trained with the tokenizer bytes"),
        ("{texts} --batch-size=3 mesh.data=2", "multiple of 2"),
    ],
)
def test_a_mistake_in_eval_gets_a_clear_error(folder, model, arguments, message):
    words = arguments.format(texts=folder / "texts.jsonl").split()
    assert message in command("eval", folder / "run", *words, succeeds=False).splitlines()[-1]


@pytest.mark.exhaustive
def test_a_run_on_bare_ids_and_its_export_evaluate_ids_but_need_a_tokenizer_for_text(folder):
    np.save("ids.npy", np.random.default_rng(0).integers(0, 256, 600, dtype=np.uint16))
    options = SequenceOptions(path="ids.npy", seq_len=LENGTH, vocab_size=256, eos_id=EOS)
    fitted("run", SequenceData(options, batch_size=2).train_batch)
    command("export", "run", "out")
    found = evaluated("run", "ids.npy", "mesh.data=1")
    assert found["bits_per_byte"] is None
    assert evaluated("out", "ids.npy", "mesh.fsdp=2")["loss"] == pytest.approx(found["loss"], 1e-5)
    assert "needs a tokenizer" in command("eval", "out", folder / "texts.jsonl", succeeds=False)
    assert evaluated("out", folder / "texts.jsonl", "mesh.data=1", "--tokenizer=bytes")["bytes"]


@pytest.mark.exhaustive
def test_a_mixtures_card_names_each_source_but_no_folder(folder, tmp_path):
    sources = [f"data.sources.{name}.path={tmp_path}/{name}.txt" for name in "ab"]
    for name, text in zip("ab", TEXTS[1:], strict=False):
        (tmp_path / f"{name}.txt").write_text("".join(f"{n} {text}" for n in range(99)))
    command(
        "train", "text-tiny", *SHORT, *sources, "train.steps=1", "model.num_layers=1", "run_dir=run"
    )
    command("export", "run", "out")
    card = (tmp_path / "out" / "README.md").read_text()
    assert "| Data | a.txt, b.txt (text) |" in card
    assert str(tmp_path) not in card
