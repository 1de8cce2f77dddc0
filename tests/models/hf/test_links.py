"""A downloaded checkpoint cannot lead its reader out of its folder."""

import json
import shutil

import pytest

from jaxprec import models
from jaxprec.errors import InputError
from jaxprec.models.hf.load import Checkpoint
from support import GOLDEN

INDEX = "model.safetensors.index.json"


@pytest.fixture
def snapshot(tmp_path):
    """Laid out as the hub's cache is, with the weights in the store that repositories share."""
    repo = tmp_path / "hub" / "models--someone--llama"
    blobs, folder = shutil.copytree(GOLDEN / "llama", repo / "blobs"), repo / "snapshots" / "0abc"
    shared = tmp_path / "hub" / "blobs" / "ab"
    folder.mkdir(parents=True)
    shared.mkdir(parents=True)
    (blobs / "shard").symlink_to((blobs / "model.safetensors").rename(shared / "abcd"))
    (blobs / INDEX).write_text(json.dumps({"weight_map": {"lm_head.weight": "shard"}}))
    (blobs / "generation_config.json").write_text("{}")
    for name in ("config.json", "generation_config.json", INDEX, "shard"):
        (folder / name).symlink_to(f"../../blobs/{name}")
    return folder


def test_the_hubs_own_links_work(snapshot, tmp_path):
    (snapshot / "my_data").symlink_to(tmp_path)
    (tmp_path / "shortcut").symlink_to(snapshot)
    for folder in (snapshot, tmp_path / "shortcut"):
        checkpoint = Checkpoint(folder)
        assert checkpoint.config == Checkpoint(GOLDEN / "llama").config
        assert checkpoint.provenance.files == (("generation_config.json", b"{}"),)


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", INDEX, "shard"])
def test_any_other_link_is_refused(snapshot, tmp_path, name):
    blob = (snapshot / name).resolve()
    blob.symlink_to(blob.rename(tmp_path / "private"))
    with pytest.raises(InputError, match=f"{name} leads to .*private, and nothing outside"):
        models.from_pretrained(snapshot)


def test_a_tokenizer_is_not_read_through_a_link_either(snapshot, tmp_path):
    (snapshot / "vocab.txt").symlink_to(tmp_path / "private")
    with pytest.raises(InputError, match="nothing outside"):
        models.load_tokenizer(snapshot)
