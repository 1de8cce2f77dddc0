"""`eval` beside transformers, and beside a run's own held-out loss."""

import json
import math

import pytest

from support import require
from support.cli import SHORT, command
from support.training import read_metrics

pytestmark = pytest.mark.slow

TEXTS = [
    "In the beginning God created the heaven and the earth. And the earth was without form, and "
    "void; and darkness was upon the face of the deep.\n",
    "Ein naïver Test: 12,345 € — 東京.",
]


def evaluated(*arguments):
    return json.loads(command("eval", *arguments, "mesh.data=1", "--json").splitlines()[-1])


@pytest.mark.parity
def test_smollm2s_perplexity_is_transformers(request, tmp_path):
    require(request, "transformers", "parity")
    import torch
    import transformers

    name, total, tokens = "HuggingFaceTB/SmolLM2-135M", 0.0, 0
    (tmp_path / "in.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in TEXTS))
    ours = evaluated(name, "in.jsonl")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for text in TEXTS:
        ids = [tokenizer.bos_token_id, *tokenizer.encode(text), tokenizer.eos_token_id]
        with torch.no_grad():
            loss = theirs(torch.tensor([ids]), labels=torch.tensor([ids])).loss.item()
        total, tokens = total + loss * (len(ids) - 1), tokens + len(ids) - 1
    assert (ours["tokens"], ours["bytes"]) == (tokens, len("".join(TEXTS).encode()))
    assert ours["perplexity"] == pytest.approx(math.exp(total / tokens), abs=1e-3)


@pytest.mark.exhaustive
def test_a_masked_models_loss_is_its_runs_held_out_loss(tmp_path):
    (tmp_path / "held.fa").write_text(f">one\n{'MKTAYIAKQRQISFVKSHFSRQLEERLGLIEVQAPILSRV' * 3}\n")
    keys = ["model.num_layers=1", "precision.preset=fp32", "data.eval_path=held.fa", "run_dir=run"]
    command("train", "esm2-tiny", *SHORT, *keys, "train.steps=2")
    found = evaluated("run", "held.fa")
    assert found["loss"] == pytest.approx(read_metrics(tmp_path / "run")[-1]["eval_loss"], rel=1e-5)
    assert 0 < found["tokens"] == found["bytes"] < 40


@pytest.mark.exhaustive
def test_a_force_fields_errors_are_its_runs_held_out_errors(request, tmp_path):
    require(request, "ase", "graph")

    def dimers(lengths):
        head = 'Properties=species:S:1:pos:R:3:forces:R:3 energy={} pbc="F F F"'
        frame = "2\n" + head + "\nH 0 0 0 {} 0 0\nH {} 0 0 {} 0 0\n"
        return "".join(frame.format((r - 1) ** 2 - 9, 2 * r - 2, r, 2 - 2 * r) for r in lengths)

    (tmp_path / "train.xyz").write_text(dimers(0.7 + 0.1 * n for n in range(8)))
    (tmp_path / "held.xyz").write_text(dimers([0.85, 1.15, 1.55]))
    keys = ["data.path=train.xyz", "data.eval_path=held.xyz", "train.batch_size=4", "mesh.data=1"]
    keys += ["train.steps=2", "optimizer.warmup_steps=1", "model.num_layers=1", "run_dir=run"]
    command("train", "tpconv-tiny", *keys, "precision.preset=fp32")
    found, logged = evaluated("run", "held.xyz"), read_metrics(tmp_path / "run")[-1]
    for name in ("loss", "force_rmse", "energy_rmse"):
        assert found[name] == pytest.approx(logged[f"eval_{name}"], rel=1e-4)
    assert (found["frames"], found["tokens"], found["perplexity"]) == (3, 6, None)
