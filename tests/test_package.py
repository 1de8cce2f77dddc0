import doctest
import importlib
import json
import pkgutil
import subprocess
import sys

import pytest

import jaxprec

PROBE = """
import json, sys, jax, optax
from flax import nnx
settings, modules = dict(jax.config.values), set(sys.modules)
from jaxprec import *
changed = [name for name, value in settings.items() if jax.config.values[name] != value]
added = {name.partition(".")[0] for name in set(sys.modules) - modules} - sys.stdlib_module_names
print(json.dumps([changed, sorted(added), jax._src.xla_bridge.backends_are_initialized()]))
"""


def modules_with_examples():
    found = pkgutil.walk_packages(jaxprec.__path__[:1], "jaxprec.")
    names = [module.name for module in found if "__main__" not in module.name]
    modules = map(importlib.import_module, dict.fromkeys([*names, "jaxprec.models.llama"]))
    return [m for m in modules if any(test.examples for test in doctest.DocTestFinder().find(m))]


def test_importing_loads_nothing_heavy_and_changes_no_setting():
    output = subprocess.run([sys.executable, "-c", PROBE], capture_output=True, check=True).stdout
    changed, added, started = json.loads(output)
    assert (changed, started) == ([], False)
    assert set(added) <= {"jax", "jaxprec", "jaxtyping", "lazy_loader", "wadler_lindig"}


@pytest.mark.whole_steps
@pytest.mark.parametrize("module", modules_with_examples(), ids=lambda module: module.__name__)
@pytest.mark.slow
def test_docstring_examples(module):
    assert doctest.testmod(module).failed == 0
