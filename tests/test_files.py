import os

import pytest

from jaxprec.files import atomic_write


def test_a_write_is_synced_before_it_replaces_the_old_file(tmp_path, monkeypatch):
    (path := tmp_path / "a").write_text("old")
    synced = []
    monkeypatch.setattr(
        os, "fsync", lambda fd: synced.append((os.fstat(fd).st_size, path.read_text()))
    )
    with atomic_write(path) as file:
        file.write(b"newer")
    assert (synced, path.read_text()) == ([(5, "old")], "newer")


def test_a_failed_write_leaves_the_old_file_and_no_other(tmp_path):
    (path := tmp_path / "a").write_text("old")
    with pytest.raises(TypeError), atomic_write(path) as file:
        file.writelines([b"new", None])
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "old"}


@pytest.mark.parametrize("name", ["a", ".a.draft"])
def test_a_write_follows_no_link(tmp_path, name):
    (tmp_path / "other").write_text("kept")
    (tmp_path / name).symlink_to("other")
    with atomic_write(tmp_path / "a") as file:
        file.write(b"new")
    assert [(tmp_path / name).read_text() for name in ("a", "other")] == ["new", "kept"]
