import json

import pytest

import jaxprec
from jaxprec.cli import main
from support.cli import in_a_process

PROBE = """
import contextlib, io, json, sys
before = set(sys.modules)
from jaxprec.cli import main
with contextlib.redirect_stdout(io.StringIO()) as text:
    for command in [[], *([name] for name in main.commands)]:
        main([*command, "--help"], standalone_mode=False)
added = {name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names
print(json.dumps([text.getvalue().count("Usage:"), sorted(added)]))
"""


def test_help_loads_nothing_but_click_and_the_lazy_loader():
    pages, loaded = json.loads(in_a_process("-c", PROBE).stdout)
    assert pages == 1 + len(main.commands)
    assert loaded == ["click", "jaxprec", "lazy_loader"]


def test_every_public_name_is_found_on_first_use():
    for name in jaxprec.__all__:
        assert getattr(jaxprec, name).__name__.rpartition(".")[2] == name
    assert set(jaxprec.__all__) <= set(dir(jaxprec))
    with pytest.raises(AttributeError, match="segment_summ"):
        jaxprec.segment_summ  # noqa: B018
