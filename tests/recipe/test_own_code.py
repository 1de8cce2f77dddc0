"""Classes that a recipe names by their file or their module."""

import os
import pickle
import sys
from pathlib import Path

import pytest

from jaxprec.errors import InputError
from jaxprec.recipe.registry import find_class


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", False)


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
    os.utime(name, (1e9, 1e9))


def load(name):
    return find_class("model", name)


def test_files_of_one_name_are_each_their_own():
    for folder in "ab":
        write(f"{folder}/net.py", f"class X: value = {folder!r}")
    assert [load(f"{folder}/net.py:X").value for folder in "aba"] == ["a", "b", "a"]
    assert load("a/net.py:X") is load("b/../a/net.py:X")
    assert type(pickle.loads(pickle.dumps(load("a/net.py:X")()))) is load("a/net.py:X")


def test_modules_of_one_name_follow_the_current_folder(tmp_path, monkeypatch):
    for folder in "ab":
        write(tmp_path / folder / "nets/small.py", f"class X: value = {folder!r}")
        monkeypatch.chdir(tmp_path / folder)
        assert load("nets.small:X").value == folder


def test_each_file_has_its_own_neighbours_whenever_it_imports_them():
    net = """
import blocks.dense
from sizes import WIDTH

class X:
    def values(self):
        import late
        return WIDTH, blocks.dense.WIDTH, late.WIDTH
"""
    for width, folder in enumerate("ab"):
        write(f"{folder}/net.py", net)
        write(f"{folder}/sizes.py", f"WIDTH = {width}")
        write(f"{folder}/blocks/__init__.py", "import blocks.dense")
        for name in ("late", "blocks/dense"):
            write(f"{folder}/{name}.py", "from sizes import WIDTH")
    first, second = load("a/net.py:X"), load("b/net.py:X")
    assert (first().values(), second().values()) == ((0, 0, 0), (1, 1, 1))
    write("c/net.py", "import sizes")
    with pytest.raises(InputError, match="No module named 'sizes'"):
        load("c/net.py:X")


@pytest.mark.parametrize("edited", ["net.py", "sizes.py"])
def test_an_edit_is_seen_though_the_size_and_the_time_are_the_same(edited):
    write("net.py", "import sizes\nclass X: value = sizes.WIDTH * 2")
    write("sizes.py", "WIDTH = 2")
    assert load("net.py:X").value == 4
    write(edited, Path(edited).read_text().replace("2", "3"))
    assert load("net.py:X").value == 6


@pytest.mark.parametrize(("name", "call"), [("json", "dumps"), ("colorsys", "rgb_to_hls")])
def test_a_file_named_as_a_library_hides_it_from_nobody(name, call, monkeypatch):
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    write(f"{name}.py", f"import {name}\nclass X: value = {name}.{call}")
    assert load(f"{name}.py:X").value is getattr(__import__(name), call)


@pytest.mark.parametrize("name", ["net.py", "net.v2.py", "my-net.py"])
def test_the_named_file_is_the_one_that_is_read(name):
    write("net/__init__.py", "class X: value = 'package'")
    write(name, "class X: value = 'file'")
    assert load(f"{name}:X").value == "file"


def test_a_missing_file_is_not_taken_from_elsewhere():
    with pytest.raises(InputError, match="cannot be imported"):
        load("absent/fractions.py:Fraction")


def test_a_module_that_the_program_has_imported_is_shared(tmp_path, monkeypatch):
    write("its_settings.py", "WIDTH = 1")
    write("net.py", "import its_settings\nclass X: value = its_settings.WIDTH")
    monkeypatch.syspath_prepend(tmp_path)
    __import__("its_settings").WIDTH = 2
    assert load("net.py:X").value == 2
    del sys.modules["its_settings"]
