"""The example loop's own tests, as a user runs them: with JAX's usual promotion."""

import importlib

import jax
import pytest

from support import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.whole_steps]


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield importlib.import_module("own_loop_test")


def test_it_trains_and_resumes(example, tmp_path):
    example.test_a_resumed_run_is_the_unbroken_one(tmp_path)
    example.test_it_learns_and_its_state_keeps_its_form()


def test_it_audits_clean(example):
    example.test_the_step_audits_clean()


@pytest.mark.exhaustive
@pytest.mark.parametrize(("precision", "error"), [("bf16", 0.03), ("fp8", 0.25)])
def test_it_matches_one_device(example, precision, error):
    example.test_the_gradients_are_those_of_one_device_in_fp32(precision, error)
