"""Checkpoints as people publish them, and whether the advice for those that we refuse works."""

import dataclasses
import fnmatch
import json
import os
import re
import shlex
import shutil
import stat

import chex
import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxprec import models
from jaxprec.data.tokenizers import ProteinTokenizer
from jaxprec.errors import InputError
from jaxprec.models.hf.load import Checkpoint
from jaxprec.runs.origin import read_origin, write_origin
from support import GOLDEN, require
from support.checkpoints import arrays, download, edited_copy, logits_of, read_config, with_files
from support.training import tiny_nemotron

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
INDEX = "model.safetensors.index.json"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 99\n"


def renamed(change):
    def edit(tensors):
        for name in list(tensors):
            tensors[change(name)] = tensors.pop(name)

    return edit


def refusal(source):
    with pytest.raises(InputError) as error:
        models.from_pretrained(source)
    return str(error.value)


def test_a_tied_table_may_be_stored_under_either_name_or_with_no_head_at_all(tmp_path):
    def as_head(tensors):
        tensors[HEAD] = tensors.pop(EMBEDDING)

    def headless(tensors):
        del tensors[HEAD]
        renamed(lambda name: name.removeprefix("model."))(tensors)

    expected = arrays(models.from_pretrained(GOLDEN / "llama"))
    del expected["head"]
    for edit, class_name in [(as_head, "LLaMAForCausalLM"), (headless, "LlamaModel")]:
        options = {"tie_word_embeddings": True, "architectures": [class_name]}
        folder = edited_copy("llama", tmp_path / class_name, options, edit)
        chex.assert_trees_all_equal(arrays(models.from_pretrained(folder)), expected)


def test_nemotrons_body_may_have_transformers_name(tmp_path):
    edit = renamed(lambda name: name.replace("backbone.", "model."))
    model = models.from_pretrained(edited_copy("nemotron_h", tmp_path, (), edit))
    table = load_file(GOLDEN / "nemotron_h" / "model.safetensors")["backbone.embeddings.weight"]
    np.testing.assert_array_equal(model.embed.embedding[...], table)


@pytest.mark.parametrize("name", ["llama", "esm2", "deepseek_v3", "nemotron_h"])
def test_keys_that_transformers_writes_for_any_model_are_taken(name, tmp_path):
    kept = {"top_k": 40, "id2label": {"0": "LABEL_0"}, "output_attentions": False}
    options = {"_attn_implementation_autoset": True, "pruned_heads": {}, "is_decoder": False}
    checkpoint = Checkpoint(edited_copy(name, tmp_path, options | kept))
    assert checkpoint.config == Checkpoint(GOLDEN / name).config
    assert kept.items() <= json.loads(checkpoint.provenance.options).items()


def test_the_first_nemotrons_spelling(tmp_path):
    options = {"head_dim": None, "attention_head_dim": 16}
    options |= {"rms_norm_eps": 1e-5, "time_step_rank": 512}
    folder = edited_copy("nemotron_h", tmp_path, options)
    assert Checkpoint(folder).config == Checkpoint(GOLDEN / "nemotron_h").config
    edited_copy("nemotron_h", tmp_path, {"attention_head_dim": 32})
    assert "attention_head_dim is 32. It contradicts head_dim" in refusal(folder)


def test_one_message_shows_every_option_that_is_refused(tmp_path):
    rope = {"rope_type": "yarn", "factor": "four", "tilt": 2}
    options = {"hidden_act": "gelu", "hidden_size": "64", "vocab_size": None, "is_causal": False}
    options |= {"qk_norm": True, "logit_scale": 2, "rope_parameters": rope}
    message = refusal(edited_copy("llama", tmp_path, options))
    for key in [*options, "rope_parameters.factor", "rope_parameters.tilt"]:
        assert key in message


def test_one_message_shows_every_kind_of_tensor_that_does_not_fit(tmp_path):
    def edit(tensors):
        for layer in range(3):
            del tensors[f"model.layers.{layer}.input_layernorm.weight"]
            tensors[f"model.layers.{layer}.self_attn.q_norm.weight"] = np.ones(16, np.float32)
        tensors["model.norm.weight"] = np.ones(64, np.int8)
        tensors[HEAD] = tensors[HEAD][:90]

    message = refusal(edited_copy("llama", tmp_path, (), edit))
    for part in [
        "layers.0.input_layernorm.weight is missing, and likewise 2 more up to model.layers.2.",
        "q_norm.weight has no place",
        "model.norm.weight is I8",
        f"{HEAD} has shape (90, 64), not (96, 64)",
    ]:
        assert part in message


def test_advice_on_a_config_works(tmp_path):
    tied = edited_copy("llama", tmp_path / "tied", {"tie_word_embeddings": True})
    key, value = re.search(r"set (\w+) to (\w+)", refusal(tied)).groups()
    models.from_pretrained(edited_copy("llama", tied, {key: json.loads(value)}))

    edited = edited_copy("esm2", tmp_path / "edited", {"rope_theta": 500})
    key, value = re.search(r"Set (\w+) to ([\d.]+) in", refusal(edited)).groups()
    assert Checkpoint(edited_copy("esm2", edited, {key: float(value)})).config.rope_theta == 1e4


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "vocab.txt"])
def test_a_git_lfs_pointer_is_named(name, tmp_path):
    folder = with_files(edited_copy("esm2", tmp_path), {name: POINTER})
    load = models.load_tokenizer if name == "vocab.txt" else models.from_pretrained
    with pytest.raises(InputError, match=f"{name}.* is a Git LFS pointer.*git lfs pull"):
        load(folder)


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o007, 0o660)])
def test_every_file_of_an_export_follows_the_umask(umask, mode, tmp_path):
    model, before = models.from_pretrained(GOLDEN / "esm2"), os.umask(umask)
    try:
        models.save_pretrained(model, tmp_path, shard_bytes=100_000)
    finally:
        os.umask(before)
    assert {stat.S_IMODE(file.stat().st_mode) for file in tmp_path.iterdir()} == {mode}


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_weights_that_are_not_finite_are_neither_loaded_nor_saved(value, tmp_path):
    def edit(tensors):
        tensors[HEAD][3, 5] = value

    assert f"{HEAD} holds NaN or inf" in refusal(edited_copy("llama", tmp_path / "in", (), edit))
    model = models.from_pretrained(GOLDEN / "llama")
    model.norm.scale.set_value(np.full(64, value, np.float32))
    with pytest.raises(InputError, match="norm/scale holds NaN or infinity"):
        models.save_pretrained(model, tmp_path / "out")
    model.norm.scale.set_value(np.full(64, 3.4e38, np.float32))
    with pytest.raises(InputError, match="norm/scale overflows bfloat16"):
        models.save_pretrained(model, tmp_path / "out", dtype="bfloat16")
    assert os.listdir(tmp_path) == ["in"]


def test_a_nemotrons_config_counts_its_stored_blocks(tmp_path):
    models.save_pretrained(tiny_nemotron(mtp_depth=2), tmp_path)
    config = read_config(tmp_path)
    assert config["num_nextn_predict_layers"] == 1
    # As the first release wrote it.
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 2}))
    assert models.from_pretrained(tmp_path).config.mtp_depth == 2


def with_frequencies(folder, change):
    def edit(tensors):
        (name,) = fnmatch.filter(tensors, "*inv_freq")
        tensors[name] = change(tensors[name]).astype(np.float32)

    return edited_copy("esm2", folder, (), edit)


def test_esm2_turns_by_its_stored_frequencies_and_exports_them(tmp_path):
    folder = with_frequencies(tmp_path / "in", lambda x: x.astype(np.float16))
    model = models.from_pretrained(folder)
    models.save_pretrained(model, tmp_path / "out", dtype="bfloat16")
    before, after = (
        [x for name, x in load_file(path / "model.safetensors").items() if "inv_freq" in name]
        for path in (folder, tmp_path / "out")
    )
    np.testing.assert_array_equal(after, before * model.config.num_layers, strict=True)

    # With nothing turning, the order of the residues means nothing.
    still = models.from_pretrained(with_frequencies(tmp_path / "still", np.zeros_like))
    ids = np.arange(4, 24)
    forward, backward = logits_of(still, np.stack([ids, ids[::-1]]))
    np.testing.assert_allclose(forward, backward[::-1], atol=1e-4)


@pytest.mark.parity
@pytest.mark.slow
def test_the_published_esm2_8m_at_its_full_length(request):
    require(request, "transformers", "parity")
    import torch
    import transformers

    name = "facebook/esm2_t6_8M_UR50D"
    ids = np.array([[0, *np.random.default_rng(0).integers(4, 24, 1022), 2]])
    ours = logits_of(download(name), ids)
    with torch.no_grad():
        theirs = transformers.EsmForMaskedLM.from_pretrained(name)(torch.tensor(ids)).logits
    np.testing.assert_allclose(ours, theirs.numpy(), atol=1e-3, rtol=0)


@dataclasses.dataclass
class Hub:
    """Stands in for `snapshot_download`, for one repository whose commits are folders."""

    root: object
    revisions: dict = dataclasses.field(default_factory=dict)
    fetched: list = dataclasses.field(default_factory=list)

    def commit(self, commit, *names):
        self.revisions |= dict.fromkeys([commit, *names], commit)
        return self.root / "remote" / commit

    def __call__(self, repository, *, revision=None, allow_patterns):
        if repository != "lab/model" or (commit := self.revisions.get(revision or "main")) is None:
            raise OSError("404 Client Error.\nRevision Not Found")
        snapshot = self.root / "models--lab--model" / "snapshots" / commit
        snapshot.mkdir(parents=True, exist_ok=True)
        for file in (self.root / "remote" / commit).iterdir():
            if any(fnmatch.fnmatch(file.name, pattern) for pattern in allow_patterns):
                self.fetched.append(shutil.copy(file, snapshot) and file.name)
        # Someone pushes while we download.
        self.revisions["main"] = self.revisions.get("next", self.revisions.get("main"))
        return str(snapshot)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", hub := Hub(tmp_path))
    return hub


def test_a_config_on_the_hub_is_refused_before_the_weights_are_downloaded(hub):
    edited_copy("llama", hub.commit("a1", "main"), {"hidden_act": "gelu"})
    assert re.search(r"lab/model@a1: hidden_act .* --revision a1", refusal("lab/model"))
    assert hub.fetched == ["config.json"]


def test_a_revision_is_taken_and_its_commit_recorded(hub, tmp_path):
    edited_copy("llama", hub.commit("a1", "main"))
    edited_copy("esm2", hub.commit("b2", "next", "refs/pr/7"))
    assert Checkpoint("lab/model").provenance.hub_name == "lab/model@a1"
    assert (tmp_path / "models--lab--model/snapshots/a1/model.safetensors").exists()
    model = models.from_pretrained("lab/model@refs/pr/7")
    assert isinstance(model, models.Esm2)
    write_origin(tmp_path, model.provenance)
    assert read_origin(tmp_path).hub_name == "lab/model@b2"
    assert "lab/model@v9 is not a folder here, and cannot be" in refusal("lab/model@v9")


def test_the_shards_that_an_index_names_are_downloaded_and_no_others(hub):
    remote = edited_copy("llama", hub.commit("a1", "main"))
    shutil.move(remote / "model.safetensors", remote / "part[1].safetensors")
    index = json.dumps({"weight_map": {HEAD: "part[1].safetensors"}}).encode()
    with_files(remote, {INDEX: index, "model.fp16.safetensors": b""})
    models.from_pretrained("lab/model")
    assert sorted(hub.fetched) == ["config.json", INDEX, "part[1].safetensors"]


def test_pickled_weights_on_the_hub_are_not_downloaded(hub):
    remote = edited_copy("esm2", hub.commit("a1", "main"))
    shutil.move(remote / "model.safetensors", remote / "pytorch_model.bin")
    assert 'EsmForMaskedLM.from_pretrained("lab/model", revision="a1")' in refusal("lab/model")
    assert hub.fetched == ["config.json"]


@pytest.mark.parity
def test_the_advice_for_pickled_weights_works(request, tmp_path, monkeypatch):
    require(request, "transformers", "parity")
    import torch
    import transformers

    monkeypatch.chdir(tmp_path)
    folder = with_files(edited_copy("esm2", tmp_path / "it's mine"), ProteinTokenizer().files)
    state = transformers.EsmForMaskedLM.from_pretrained(folder).state_dict()
    (folder / "model.safetensors").rename(tmp_path / "old")
    torch.save(state, folder / "pytorch_model.bin")
    program, option, code = shlex.split(refusal(folder).partition("this writes: ")[2])
    assert (program, option) == ("python", "-c")
    exec(code)
    expected = arrays(models.from_pretrained(GOLDEN / "esm2"))
    chex.assert_trees_all_equal(arrays(models.from_pretrained("OUT")), expected)
    assert models.load_tokenizer("OUT").name == ProteinTokenizer().name
