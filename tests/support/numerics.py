"""A reference for what a survey finds, and sharing its programs among calls of `fit`."""

import functools
from unittest import mock

import jax.numpy as jnp
import numpy as np

from jaxprec.formats import FORMATS
from jaxprec.train.numerics import inspector
from support.shared_steps import fit_sharing_steps

_SHARED = {name: functools.cache(getattr(inspector, name)) for name in ("Survey", "FaultFinder")}


def sharing_surveys():
    return mock.patch.multiple(inspector, **_SHARED)


def fit_sharing_surveys(key, *arguments, **options):
    with sharing_surveys():
        return fit_sharing_steps(key, *arguments, **options)


def reference_losses(name, role, matrices):
    """Over matrices that are each quantized by themselves, along their rows and their columns."""
    pairs = [(np.asarray(x).astype(jnp.bfloat16), axis) for x in matrices for axis in (0, 1)]
    quantized = [FORMATS[name].reference(x, axis, role) for x, axis in pairs]
    exact = np.concatenate([x.astype(float).ravel() for x, _ in pairs])
    values = np.concatenate([q.values.ravel() for q in quantized])
    codes = np.concatenate([q.data.ravel() & 0x7F for q in quantized])
    largest = 0x7B if (name, role) == ("fp8", "dy") else 0x7E
    return {
        "flushed": np.mean(values[exact != 0] == 0),
        "saturated": np.mean(codes[exact != 0] == largest),
        "snr_db": 10 * np.log10(np.square(exact).sum() / np.square(values - exact).sum()),
    }
