"""docs/api.md against the public names and their signatures."""

import importlib
import inspect
import operator
import pkgutil
import re

import jax.numpy as jnp
import pytest

import jaxprec
from jaxprec.cli import main
from support import ROOT

_, *PARTS = re.split(r"^## `?(.+?)`?$", (ROOT / "docs/api.md").read_text(), flags=re.MULTILINE)
ENTRIES = {
    title: re.findall(r"`(.+?)`", " ".join(re.findall(r"^\| (.+?) \|", text, re.MULTILINE)))
    for title, text in zip(PARTS[::2], PARTS[1::2], strict=True)
}
COMMANDS = ENTRIES.pop("Commands")
INTERNAL = {"jaxprec.formats", "jaxprec.matmul"}
# So that `import *` needs no extra.
NOT_IN_ALL = {"jaxprec.data": ["AtomsData"]}


def test_every_public_package_and_command_has_its_place():
    names = {module.name for module in pkgutil.iter_modules(jaxprec.__path__[:1], "jaxprec.")}
    names |= {"jaxprec", "jaxprec.models", "jaxprec.models.tpconv"}
    exporting = {name for name in names if getattr(importlib.import_module(name), "__all__", ())}
    assert set(ENTRIES) == exporting - INTERNAL
    assert {entry.split()[1] for entry in COMMANDS} == set(main.commands)


@pytest.mark.parametrize("package", ENTRIES)
def test_it_lists_the_public_names_and_no_others(package):
    module = importlib.import_module(package)
    public = [*module.__all__, *NOT_IN_ALL.get(package, ())]
    listed = {re.match(r"\w+", entry)[0] for entry in ENTRIES[package]}
    assert listed == {name for name in public if f"{package}.{name}" not in ENTRIES}


@pytest.mark.parametrize("package", ENTRIES)
def test_its_signatures_are_the_real_ones(package):
    for entry in (entry for entry in ENTRIES[package] if entry.endswith(")")):
        name, _, arguments = entry[:-1].partition("(")
        shown = _parameters(eval(f"lambda {arguments.removesuffix('...')}: 0", {"jnp": jnp}))
        found = operator.attrgetter(name)(importlib.import_module(package))
        real = _parameters(found.__init__ if inspect.isclass(found) else found)
        if arguments.endswith("..."):
            # Of those that are left out, none may be required, or come first by position.
            first = [p for p in shown if p.kind is p.POSITIONAL_OR_KEYWORD]
            assert first == real[: len(first)], entry
            named = {p.name for p in shown}
            real = [p for p in real if p.name in named or _is_required(p)]
        assert shown == real, entry


def _parameters(fn):
    parameters = inspect.signature(fn).parameters.values()
    return [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]


def _is_required(p):
    return p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
