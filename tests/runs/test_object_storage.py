"""Why a run folder cannot be on S3, and what a user does instead."""

import os
from pathlib import Path

import jax.numpy as jnp
import orbax.checkpoint as ocp
import pytest
import tensorstore as ts

from jaxprec.errors import InputError
from jaxprec.files import object_store
from jaxprec.runs.run_folder import saved_steps
from support.bigram import train
from support.cli import command
from support.s3 import s3  # noqa: F401


@pytest.mark.slow
def test_orbax_cannot_save_to_a_bucket_that_tensorstore_can_write(s3):  # noqa: F811
    """When this fails, orbax has learnt to, and the refusal should go."""
    spec = {"driver": "s3", "bucket": s3.name, "endpoint": s3.endpoint, "aws_region": "us-east-1"}
    store = ts.KvStore.open(spec | {"aws_credentials": {"type": "environment"}}).result()
    store["by-tensorstore"] = b"bytes"
    assert s3.fs.cat(f"{s3.url}/by-tensorstore") == b"bytes"
    # A commit file is orbax's way for storage that cannot rename.
    options = ocp.options.AtomicityOptions(mode=ocp.options.AtomicityMode.COMMIT_FILE)
    checkpointer = ocp.Checkpointer(ocp.StandardCheckpointHandler(), atomicity_options=options)
    with pytest.raises(ValueError, match=r"should be absolute. Got s3:/bucket"):
        checkpointer.save(f"{s3.url}/1", {"x": jnp.ones(4)})
    # In its other layout it reports success, and the arrays are on this machine.
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False)
    ocp.Checkpointer(handler, atomicity_options=options).save(f"{s3.url}/2", {"x": jnp.ones(4)})
    assert s3.fs.exists(f"{s3.url}/2/commit_success.txt")
    assert not s3.fs.exists(f"{s3.url}/2/x/0")
    assert Path(f"s3:/{s3.name}/2/x/0").is_file()


@pytest.mark.slow
@pytest.mark.parametrize("key", ["run_dir={}/run", "branch_from={}/run@4"])
def test_a_recipe_is_refused_before_anything_is_asked_of_the_store(s3, key):  # noqa: F811
    output = command("train", "quickstart", key.format(s3.url), succeeds=False)
    assert f"{key.partition('=')[0]} must be a folder" in output
    assert "aws s3 sync" in output
    assert (s3.requests, os.listdir()) == ([], [])


def test_an_address_that_pathlib_has_mangled_is_refused_too():
    with pytest.raises(InputError, match="aws s3 sync"):
        train(Path("s3://bucket/run"), 1)
    assert not os.listdir()


@pytest.mark.slow
def test_a_copy_through_a_bucket_resumes_even_if_it_was_cut_short(s3, tmp_path):  # noqa: F811
    expected = train(tmp_path / "run", 6, checkpoint_every=3)
    s3.fs.put(str(tmp_path / "run"), f"{s3.url}/run", recursive=True)
    arrays = s3.fs.find(f"{s3.url}/run/checkpoints/6", detail=True)
    s3.fs.rm_file(max(arrays, key=lambda name: arrays[name]["size"]))
    s3.fs.get(f"{s3.url}/run", str(tmp_path / "copy"), recursive=True)
    assert train(tmp_path / "copy", 6, checkpoint_every=3) == expected
    assert (tmp_path / "copy/checkpoints/6.damaged").is_dir()
    assert saved_steps(tmp_path / "copy") == [3, 6]


@pytest.mark.slow
def test_a_read_outlasts_dropped_connections(s3):  # noqa: F811
    s3.fs.pipe(f"{s3.url}/tokens", content := bytes(range(256)) * 40)
    store, path = object_store(f"{s3.url}/tokens")
    s3.drop(2)
    assert store.cat_file(path, start=100, end=9000) == content[100:9000]
    assert not s3.drops_left


@pytest.mark.slow
def test_no_metadata_service_is_among_the_sources_of_credentials(s3):  # noqa: F811
    sources = object_store(s3.url)[0].session.get_component("credential_provider").providers
    assert {"env", "iam-role"} & {source.METHOD for source in sources} == {"env"}
