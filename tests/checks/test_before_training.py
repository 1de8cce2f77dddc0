"""A run stops before its first step if a kernel that it calls is wrong."""

import optax
import pytest

import jaxprec as jp
from jaxprec import train
from jaxprec.checks import before_training
from jaxprec.checks.harness import Harness
from jaxprec.formats import FORMATS
from support import exhaustive, faults
from support.cli import SHORT, command
from support.training import dna_batch, make_steps, tiny_deepseek, tiny_llama

pytestmark = pytest.mark.usefixtures("forgetful")


def fit(model, folder):
    options = {"steps": 1, "run_dir": folder, "mesh": train.make_mesh(data=1), "save": False}
    return train.fit(model, train.CausalLM(), optax.sgd(0.1), dna_batch, **options)


@pytest.mark.parametrize("goes_on", [False, exhaustive(True)])
@pytest.mark.slow
def test_a_wrong_kernel_stops_the_command_and_names_a_key_that_works(
    tmp_path, monkeypatch, goes_on
):
    faults.plant_wrong_kernel(monkeypatch, FORMATS["fp8"])
    arguments = ["train", "quickstart", *SHORT, "precision.preset=fp8", "model.num_layers=1"]
    arguments += [f"run_dir={tmp_path}", "benchmark=true"]
    output = command(*arguments, succeeds=False)
    assert "format/fp8/planted/dense failed before the first step" in output
    assert "set precision.backend=portable" in output
    assert "step 1/" not in output
    if goes_on:
        output = command(*arguments, "precision.backend=portable")
        assert "passed format/fp8/portable/dense" in output
        assert "step 6/6" in output


def test_a_wrong_quantizer_stops_fit(tmp_path, monkeypatch):
    faults.plant_wrong_quantizer(monkeypatch)
    with pytest.raises(jp.JaxprecError, match=r"portable/quantizer failed.*precision.preset=bf16"):
        fit(tiny_llama("mxfp8", num_layers=1), tmp_path)
    assert not (tmp_path / "metrics.jsonl").exists()


def test_wrong_attention_stops_fit(tmp_path, as_hopper, monkeypatch):
    faults.cudnn_on_cpu(monkeypatch, lambda options: options | {"is_causal": False})
    with pytest.raises(
        jp.JaxprecError, match=r"cudnn/causal-32x32 failed.*kernels.attention=tiled"
    ):
        fit(tiny_llama("bf16", num_layers=1), tmp_path)


@pytest.mark.whole_steps
@pytest.mark.slow
def test_on_a_gpu_every_kind_of_kernel_in_the_step_is_checked(as_hopper, monkeypatch):
    faults.cudnn_on_cpu(monkeypatch)
    model = tiny_deepseek("fp8", rotary_head_dim=8, value_head_dim=8, mtp_depth=0)
    steps = make_steps(model, "bfloat16", expert=2)
    names = []
    with before_training.checking_gpu_kernels(Harness(steps.layout.mesh)):
        steps.trace(steps.abstract_state, steps.place(dna_batch(0)))
        monkeypatch.setattr(Harness, "device", type("Gpu", (), {"platform": "gpu"}))
        monkeypatch.setattr(before_training, "run_once", lambda f, *x: names.append(f(*x).name))
    assert sorted(names) == [
        "attention/cudnn/causal-16x8",
        "exchange/xla",
        *(f"format/fp8/portable/{part}" for part in ("dense", "experts", "quantizer")),
    ]
