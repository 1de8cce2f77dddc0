"""The check that a native back end reaches FP8 kernels, on programs compiled for GPUs."""

import functools

import numpy as np
import pytest

from jaxprec.checks.harness import Harness
from jaxprec.checks.matmul import dense_passes, experts_passes
from jaxprec.checks.narrow_kernels import require_narrow_kernels
from jaxprec.checks.outcome import Failed
from jaxprec.formats import FORMATS
from jaxprec.plan.driverless import without_a_driver
from jaxprec.plan.targets import TARGETS
from jaxprec.train import make_mesh
from support import BF16

pytestmark = pytest.mark.te
SLOW = {"marks": pytest.mark.slow}


def kernels_of(hardware, format, backend, *, experts=False):
    harness = Harness(make_mesh(devices=TARGETS[hardware].devices(1)[:1]))
    x = np.zeros((256, 256), BF16)
    inputs = (x, x, np.stack([x, x]), np.zeros(2, np.int32)) if experts else (x, x, x)
    passes = experts_passes if experts else dense_passes
    with without_a_driver(harness.mesh):
        program = functools.partial(passes, FORMATS[format].backends[backend])
        return require_narrow_kernels(harness.compile(program, *inputs))


@pytest.mark.parametrize(
    ("hardware", "format", "backend", "experts", "kernel"),
    [
        ("h100", "fp8", "xla", False, "__cublas$lt$matmul$f8"),
        pytest.param("gb200", "mxfp8", "te", True, "te_grouped_gemm", **SLOW),
        pytest.param("gb200", "fp8-block", "xla", False, "scaled-dot", **SLOW),
    ],
)
def test_a_native_back_end_passes(hardware, format, backend, experts, kernel):
    assert kernel in kernels_of(hardware, format, backend, experts=experts)


@pytest.mark.slow
def test_fp8_operands_that_xla_widens_fail(monkeypatch):
    monkeypatch.setattr("jaxprec.formats.fp8.xla._ALGORITHM", None)
    with pytest.raises(Failed, match=r"compiled it to a dot of f8"):
        kernels_of("h100", "fp8", "xla")
