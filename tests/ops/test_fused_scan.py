"""How a fused scan is chosen, called and checked, with a recurrence in place of cuDNN's kernel."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxprec as jp
from jaxprec.checks import before_training
from jaxprec.checks.harness import Harness
from jaxprec.checks.scan import scan_check, scan_inputs
from jaxprec.hardware import cudnn_frontend
from jaxprec.ops import cudnn_scan, hopper_scan, kernels
from jaxprec.ops.assumptions import noting_assumptions
from jaxprec.ops.chunked_scan import chunked_scan
from jaxprec.ops.state_space import state_space_scan
from jaxprec.programs.declared import declaration
from jaxprec.programs.kernel_calls import ScanCall, noting_calls
from jaxprec.train import make_mesh
from support import BF16, F32, equations, relative_error

CALL = ScanCall("cudnn", jnp.dtype(BF16), 1, (64, 128), 3)
ROWS = np.array([[1, 1, 2, 1, 1, 1], [5, 5, 5, 5, 5, 5]], np.int32)


def recurrence(cu_seqlens, x, dt, a, b, c, skip):
    def step(state, token):
        x, dt, b, c, opens = token
        kept = jnp.where(opens, 0, jnp.exp(dt * a))[:, None, None] * state
        state = kept + jnp.einsum("h,hp,hn->hpn", dt, x, b)
        return state, jnp.einsum("hpn,hn->hp", state, c) + skip[:, None] * x

    b, c = (v.astype(F32).repeat(x.shape[1] // v.shape[1], 1) for v in (b, c))
    tokens = x.astype(F32), jnp.fmax(dt, 0), b, c, jnp.isin(jnp.arange(len(x)), cu_seqlens)
    return jax.lax.scan(step, jnp.zeros((*x.shape[1:], b.shape[-1])), tokens)[1].astype(x.dtype)


def pretend(monkeypatch, generation=10, kernel=recurrence):
    def forward(x, dt, a, b, c, cu_seqlens, *, D, dt_softplus):
        assert not dt_softplus
        inputs = cu_seqlens, x, dt, a, b, c, D
        return kernel(*inputs), None, inputs

    def backward(inputs, dy):
        gradients = jax.vjp(functools.partial(kernel, inputs[0]), *inputs[1:])[1](dy)
        names = "dx", "ddt", "da", "db", "dc", "dd"
        return types.SimpleNamespace(**dict(zip(names, gradients, strict=True)))

    theirs = types.SimpleNamespace(mamba2_fwd=forward, mamba2_bwd=backward)
    monkeypatch.setattr(cudnn_frontend, "load", lambda: theirs)
    monkeypatch.setattr(cudnn_frontend, "missing", lambda: None)
    monkeypatch.setattr(kernels, "gpu_generation", lambda device: generation)
    kernels.announce.cache_clear()


def inputs(segment_ids=ROWS, call=CALL):
    return *map(jnp.asarray, scan_inputs(call, *segment_ids.shape)[1:-1]), segment_ids


def scan(*arrays, **options):
    with jp.use_kernels(attention="tiled", **options):
        return jax.jit(lambda *v: state_space_scan(*v, 4))(*arrays)


def test_each_row_ends_with_the_empty_documents_that_it_does_not_need():
    assert cudnn_scan.boundaries(ROWS, 4).tolist() == [0, 2, 3, 6, 6, 12, 12, 12, 12]
    assert cudnn_scan.boundaries(ROWS, 2).tolist() == [0, 2, 6, 12, 12]
    assert [bool(cudnn_scan.fits(ROWS, most)) for most in (2, 3)] == [False, True]


@pytest.mark.parametrize("most", [2, 3])
def test_a_row_with_any_number_of_documents_is_right(monkeypatch, capsys, most):
    pretend(monkeypatch)
    with noting_calls() as calls:
        y = scan(*inputs(), max_documents=most)
    assert relative_error(y, jax.jit(chunked_scan, static_argnums=7)(*inputs(), 4)) < 1e-2
    assert calls == [ScanCall("cudnn", BF16, 1, (64, 128), most)]
    assert "scan is cudnn" in capsys.readouterr().err


def test_an_optimistic_step_has_no_branch_and_notes_a_row_that_is_too_full(monkeypatch):
    def step(*arrays):
        with noting_assumptions(True) as noted:
            return state_space_scan(*arrays, 4), noted.failed()

    pretend(monkeypatch)
    with jp.use_kernels(attention="tiled", max_documents=2):
        traced = jax.jit(step).trace(*inputs())
    assert "cond" not in {e.primitive.name for e in equations(traced.jaxpr)}
    assert traced.lower().compile()(*inputs())[1]


def test_a_time_step_that_is_nan_is_not_clamped_away(monkeypatch):
    pretend(monkeypatch)
    x, dt, *rest = inputs()
    assert np.isnan(scan(x, dt.at[0, 1, 0].set(np.nan), *rest).astype(F32)[0, 1, 0]).all()


def test_auto_says_why_it_falls_back_and_a_forced_kernel_refuses(monkeypatch, capsys):
    pretend(monkeypatch)
    narrow = inputs(call=ScanCall("cudnn", BF16, 1, (8, 16), 3))
    with jp.use_kernels(attention="tiled"):
        jax.eval_shape(lambda *v: state_space_scan(*v, 4), *narrow)
    assert "xla (not cudnn: it needs heads of 64" in capsys.readouterr().err
    with pytest.raises(jp.JaxprecError, match=r"'cudnn' cannot run: .* not 8 and 16"):
        scan(*narrow, scan="cudnn")
    with pytest.raises(jp.JaxprecError, match=r"'mosaic' cannot run: .* capability 9"):
        scan(*narrow, scan="mosaic")


@pytest.mark.parametrize(("choice", "expected"), [("auto", ["mosaic"]), ("xla", [])])
def test_hopper_gets_the_mosaic_kernel_unless_it_is_turned_off(monkeypatch, choice, expected):
    pretend(monkeypatch, generation=9)
    called = []
    monkeypatch.setitem(vars(hopper_scan), "obstacle", lambda x, b: None)
    monkeypatch.setitem(vars(hopper_scan), "scan", lambda x, *_: called.append("mosaic") or x)
    with jp.use_kernels(attention="tiled", scan=choice), noting_calls() as calls:
        jax.eval_shape(lambda *v: state_space_scan(*v, 4), *inputs())
    assert called == [call.kernel for call in calls] == expected


def test_it_declares_at_least_the_recurrences_work(monkeypatch):
    pretend(monkeypatch)
    *arrays, segment_ids = inputs(np.ones((1, 128), np.int32))

    def loss(*arrays):
        return cudnn_scan.scan(*arrays, segment_ids, documents=1).astype(F32).sum()

    program = jax.make_jaxpr(jax.grad(loss))(*arrays)
    found = dict(filter(None, (declaration(str(e.source_info.name_stack)) for e in program.eqns)))
    # A multiply-add to write each element of the state, and one to read it.
    useful = 4 * arrays[0].size * 128
    assert found["cudnn_mamba2"]["bf16"] >= useful
    assert found["cudnn_mamba2_backward"]["bf16"] >= 2 * useful


@pytest.mark.slow
def test_the_check_passes_a_sound_kernel_and_stops_one_that_joins_documents(monkeypatch):
    harness = Harness(make_mesh(data=1))
    pretend(monkeypatch)
    assert scan_check(harness, CALL).run()[0].status == "passed"
    pretend(monkeypatch, kernel=lambda starts, *rest: recurrence(starts[::3], *rest))
    with pytest.raises(jp.JaxprecError, match=r"scan/cudnn/64x128 failed.*kernels.scan=xla"):
        before_training.check_calls(harness, [CALL])
