"""Tracing and compiling a step once for all the calls of `fit` that would make the same one."""

from unittest import mock

from jaxprec.train import fit
from jaxprec.train.step import Steps

_STEPS = {}


def fit_sharing_steps(key, *arguments, **options):
    """`key` is hashable, and stands for the model's architecture, the task and the optimizer."""

    def steps(model, task, optimizer, mesh, **options):
        if (whole_key := (key, mesh, *options.items())) not in _STEPS:
            _STEPS[whole_key] = Steps(model, task, optimizer, mesh, **options)
        return _STEPS[whole_key]

    with mock.patch("jaxprec.train.loop.Steps", steps):
        return fit(*arguments, **options)
