import doctest
import importlib
import json
import pkgutil
import subprocess
import sys
import tomllib

import pytest

import jaxprec
from support import ROOT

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


def test_a_script_in_a_clone_imports_the_models_and_no_training_library(tmp_path):
    """The clone's `jaxprec/` comes first on the path, and hides an installed one."""
    for folder in ("jaxprec", "models", "configs"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    (tmp_path / "script.py").write_text(
        "import sys, jaxprec.configs, jaxprec.models\n"
        "print(jaxprec.models.__file__, jaxprec.configs.find_recipe('quickstart'))\n"
        "print(*{name.partition('.')[0] for name in sys.modules})"
    )
    output = subprocess.check_output([sys.executable, tmp_path / "script.py"], text=True).split()
    assert output[:2] == [f"{tmp_path}/models/__init__.py", f"{tmp_path}/configs/quickstart.yaml"]
    assert "flax" in output
    assert not {"grain", "orbax", "tensorboardX"} & set(output)


def test_a_wheel_would_hold_every_file():
    build = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    packed, present = set(), set()
    for package in build["packages"]:
        top = max(name for name in build["package-dir"] if f"{package}.".startswith(f"{name}."))
        folder = ROOT.joinpath(build["package-dir"][top], *package.removeprefix(top).split("."))
        assert (folder / "__init__.py").exists(), package
        for pattern in ["*.py", *build["package-data"].get(package, [])]:
            packed.update(folder.glob(pattern))
    for folder in build["package-dir"].values():
        present.update(path for path in (ROOT / folder).rglob("[!.]*") if path.is_file())
    assert not {path for path in present - packed if "__pycache__" not in path.parts}


@pytest.mark.whole_steps
@pytest.mark.parametrize("module", modules_with_examples(), ids=lambda module: module.__name__)
@pytest.mark.slow
def test_docstring_examples(module):
    assert doctest.testmod(module).failed == 0
