import json
import os

import jax
import pytest

from jaxprec.doctor import training
from jaxprec.formats import FORMATS
from jaxprec.hardware import startup
from jaxprec.recipe.registry import MODELS
from support import ROOT, faults
from support.cli import command, in_a_process

WITH_FAULTS = """
import pytest
from jaxprec.cli import main
from jaxprec.doctor import training
from jaxprec.formats import FORMATS
from support import faults

# One model will do. tests/gpu trains the others.
training.models = lambda count, real=training.models: {"llama": real(count)["llama"]}
faults.plant_wrong_kernel(patch := pytest.MonkeyPatch(), FORMATS["fp8"])
faults.plant_wrong_quantizer(patch)
main(["doctor", "--full", "--json"])
"""


@pytest.fixture(autouse=True)
def _started():
    """Then the checks run in this process, as in any other test's."""
    jax.devices()


def test_it_says_what_would_run_and_why_the_rest_cannot():
    output = command("doctor")
    assert jax.__version__ in output
    assert "8 x cpu" in output
    assert output.count("portable  would be used") == len(FORMATS)
    assert "cannot run: it needs a Blackwell" in output
    assert f"{1 + 2 * len(FORMATS)} passed, 0 failed" in output


def test_scales_16384_times_too_large_fail_and_so_does_a_gpu_that_jax_lacks(monkeypatch):
    faults.plant_wrong_quantizer(monkeypatch)
    monkeypatch.setattr("jaxprec.checks.suite.FORMATS", {"mxfp8": FORMATS["mxfp8"]})
    monkeypatch.setattr(startup, "_cpu_was_asked_for", lambda: False)
    monkeypatch.setattr(startup, "has_gpu", lambda: True)
    output = command("doctor", succeeds=False)
    assert "FAILED   format/mxfp8/portable/quantizer" in output
    assert "FAILED   devices: this machine has an NVIDIA GPU, but JAX has only the CPU" in output


def test_every_model_is_trained():
    assert training.models(1).keys() == MODELS.keys()


@pytest.mark.exhaustive
def test_full_finds_a_wrong_kernel_and_a_wrong_quantizer_and_does_the_rest(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    for name in ("HOME", "TMPDIR", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    result = in_a_process("-c", WITH_FAULTS)
    report = json.loads(result.stdout)
    assert (result.returncode, report["ok"]) == (1, False)
    assert (report["versions"]["jax"], report["devices"][0]["count"]) == (jax.__version__, 2)
    expected = {
        "format/fp8/planted/dense": "failed",
        "format/fp8/planted/experts": "failed",
        "format/fp8-block/portable/quantizer": "failed",
        "format/mxfp8/portable/quantizer": "failed",
        "format/mxfp8/te/dense": "skipped",
        "exchange/nccl": "skipped",
    }
    sound = ("format/fp8/portable", "attention/tiled", "exchange/xla", "model", "checkpoint")
    found = {check["name"]: check["status"] for check in report["checks"]}
    expected |= {name: "passed" for name in found if name.startswith(sound)}
    assert {name: found[name] for name in expected} == expected, result.stdout
    assert {"model/llama", "checkpoint/resume", "speed/format/mxfp8/portable/dense"} < {*found}
    assert not list(tmp_path.iterdir())
