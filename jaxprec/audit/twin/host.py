"""One primitive on NumPy's arrays.

JAX would compile each for each shape, which costs a thousand times what a small one takes to run.
So the common ones are NumPy's, and only the rest are JAX's.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxprec.audit.primitives import COPIES
from jaxprec.dtypes import is_narrow
from jaxprec.programs.interpreter import dtype_of, in_dtype, is_float
from jaxprec.programs.replay import bind

Kernel = Callable[..., Sequence[Any]]

narrow = functools.cache(lambda dtype: is_float(dtype) and is_narrow(dtype))


def widen(x: Any) -> Any:
    return x.astype(np.float32) if isinstance(x, np.ndarray) and narrow(x.dtype) else x


def to_host(x: Any) -> Any:
    """Keys, tokens and references stay JAX's."""
    if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        if len(x.sharding.device_set) == 1:
            return x
        data = to_host(jax.random.key_data(x))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
    return np.asarray(x) if isinstance(x, jax.Array | np.ndarray | np.generic) else x


def library_of(x: Any) -> Any:
    return np if isinstance(x, np.ndarray) else jnp


def _unsigned(x: np.ndarray) -> np.ndarray:
    return x.view(f"u{x.itemsize}")


def _select(which: np.ndarray, *cases: np.ndarray) -> np.ndarray:
    if not which.ndim:
        return cases[int(which)]
    if which.dtype == bool:
        return np.where(which, cases[-1], cases[0])
    return np.choose(which, cases, mode="clip")


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{op: getattr(np, op) for op in ("add", "abs", "sign", "floor", "ceil", "square", "sqrt")},
    **{
        op: getattr(np, op)
        for op in ("exp", "exp2", "expm1", "log", "log2", "log1p", "tanh", "sin", "cos")
    },
    **{"add_any": np.add, "sub": np.subtract, "mul": np.multiply, "div": _divide, "rem": np.fmod},
    **{"neg": np.negative, "max": np.maximum, "min": np.minimum, "pow": np.power},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{"gt": np.greater, "ge": np.greater_equal, "is_finite": np.isfinite, "select_n": _select},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    "shift_left": np.left_shift,
    "shift_right_logical": lambda a, b: (_unsigned(a) >> _unsigned(b)).view(a.dtype),
    "shift_right_arithmetic": lambda a, b: a.view(f"i{a.itemsize}") >> b.view(f"i{a.itemsize}"),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "clamp": lambda low, x, high: np.minimum(np.maximum(low, x), high),
}
"""Those with no parameter that matters, which so take operands of any shape."""


def _window(shape: Sequence[int], starts: Sequence[Any], sizes: Sequence[int]) -> tuple[slice, ...]:
    firsts = (min(max(int(at), 0), n - size) for at, n, size in zip(starts, shape, sizes))  # noqa: B905
    return tuple(slice(first, first + size) for first, size in zip(firsts, sizes, strict=True))


def _update_slice(p: Any, x: np.ndarray, update: np.ndarray, *starts: Any) -> np.ndarray:
    result = x.copy()
    result[_window(x.shape, starts, update.shape)] = update
    return result


def _broadcast(p: Any, x: np.ndarray) -> np.ndarray:
    sizes = dict(zip(p["broadcast_dimensions"], x.shape, strict=True))
    x = x.transpose(np.argsort(p["broadcast_dimensions"]))
    return np.broadcast_to(x.reshape([sizes.get(d, 1) for d in range(len(p["shape"]))]), p["shape"])


def _pad(p: Any, x: np.ndarray, value: np.ndarray) -> np.ndarray:
    shape, places, kept = [], [], []
    for n, (low, high, between) in zip(x.shape, p["padding_config"], strict=True):
        first, spread = max(low, 0), max(n + (n - 1) * between, 0)
        shape.append(first + spread + max(high, 0))
        places.append(slice(first, first + spread, between + 1))
        kept.append(slice(first - low, first + spread + high))
    result = np.full(shape, value, x.dtype)
    result[tuple(places)] = x
    return result[tuple(kept)]


def _slice(p: Any, x: np.ndarray) -> np.ndarray:
    strides = p["strides"] or [1] * x.ndim
    return x[tuple(map(slice, p["start_indices"], p["limit_indices"], strides))]


_MOVES: dict[str, Callable[..., Any]] = {
    "reshape": lambda p, x: x.transpose(p["dimensions"] or range(x.ndim)).reshape(p["new_sizes"]),
    "squeeze": lambda p, x: x.squeeze(p["dimensions"]),
    "transpose": lambda p, x: x.transpose(p["permutation"]),
    "rev": lambda p, x: np.flip(x, p["dimensions"]),
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "dynamic_slice": lambda p, x, *starts: x[_window(x.shape, starts, p["slice_sizes"])],
    "dynamic_update_slice": _update_slice,
    "concatenate": lambda p, *xs: np.concatenate(xs, p["dimension"]),
    "stack": lambda p, *xs: np.stack(xs, p["axis"]),
    "unstack": lambda p, x: tuple(np.moveaxis(x, p["axis"], 0)),
    "split": lambda p, x: np.split(x, np.cumsum(p["sizes"])[:-1], p["axis"]),
    "tile": lambda p, x: np.tile(x, p["reps"]),
    "pad": _pad,
    "select_n": lambda p, *xs: _select(*xs),
}


def _dot(p: Any, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    def as_matrices(x: np.ndarray, summed: Any, batch: Any) -> tuple[np.ndarray, list[int]]:
        free = [dim for dim in range(x.ndim) if dim not in (*summed, *batch)]
        sizes = [math.prod(x.shape[dim] for dim in dims) for dims in (batch, free, summed)]
        return x.transpose((*batch, *free, *summed)).reshape(sizes), [x.shape[dim] for dim in free]

    summed, batch = p["dimension_numbers"]
    (left, rows), (right, columns) = map(as_matrices, (a, b), summed, batch)
    if a.dtype.kind != "f":
        left, right = left.astype(np.int64), right.astype(np.int64)
    product = left @ right.swapaxes(1, 2)
    return product.reshape([*(a.shape[dim] for dim in batch[0]), *rows, *columns])


def _convert(p: Any, x: np.ndarray) -> np.ndarray:
    if x.dtype.kind == "f" and np.dtype(p["new_dtype"]).kind in "iu":
        limits = np.iinfo(p["new_dtype"])
        return np.clip(np.nan_to_num(x.astype(np.float64)), limits.min, limits.max)
    return x


def _iota(p: Any) -> np.ndarray:
    counted = np.arange(
        p["shape"][p["dimension"]], dtype=np.float32 if narrow(p["dtype"]) else p["dtype"]
    )
    return _broadcast({"shape": p["shape"], "broadcast_dimensions": (p["dimension"],)}, counted)


def _platform_index(p: Any) -> int:
    cpu = (at for at, names in enumerate(p["platforms"]) if names and "cpu" in names)
    return next(cpu, len(p["platforms"]) - 1)


_COMPUTED: dict[str, Callable[..., Any]] = {
    "convert_element_type": _convert,
    "dot_general": _dot,
    "iota": _iota,
    "integer_pow": lambda p, x: x * x * x if p["y"] == 3 else x ** p["y"],
    "platform_index": _platform_index,
    # NumPy adds one row after another, where FP32 would drift.
    "reduce_sum": lambda p, x: x.sum(tuple(p["axes"]), float if x.dtype.kind == "f" else x.dtype),
    "reduce_max": lambda p, x: x.max(tuple(p["axes"])),
    "reduce_min": lambda p, x: x.min(tuple(p["axes"])),
    "reduce_and": lambda p, x: np.bitwise_and.reduce(x, tuple(p["axes"])),
    "reduce_or": lambda p, x: np.bitwise_or.reduce(x, tuple(p["axes"])),
    "argmax": lambda p, x: x.argmax(*p["axes"]),
    "argmin": lambda p, x: x.argmin(*p["axes"]),
}


def _dtypes(equation: Any) -> list[Any]:
    return [dtype_of(variable) for variable in (*equation.invars, *equation.outvars)]


def _suits_numpy(equation: Any) -> bool:
    is_plain = (
        isinstance(t, np.dtype) and (t.kind in "biuf" or narrow(t)) for t in _dtypes(equation)
    )
    return all(is_plain) and all(variable.aval.size for variable in equation.invars)


def moving(equation: Any) -> Kernel | None:
    """If it only moves elements, a kernel for any dtype."""
    op = equation.primitive.name
    if op in COPIES or op == "optimization_barrier":
        return lambda *xs: xs
    if op not in _MOVES or not _suits_numpy(equation):
        return None
    move = functools.partial(_MOVES[op], equation.params)
    if op in ("split", "unstack"):
        return lambda x: [*map(np.asarray, move(x))]
    return lambda *xs: [np.asarray(move(*xs))]


def in_fp32(equation: Any) -> Kernel:
    """It takes widened operands, and rounds nothing to a narrow float."""
    op, params = equation.primitive.name, equation.params
    if op == "reduce_precision":
        return lambda x: [x]
    if (op in ELEMENTWISE or op in _COMPUTED) and _suits_numpy(equation):
        compute = ELEMENTWISE.get(op) or functools.partial(_COMPUTED[op], params)
        dtype = np.float32 if narrow(own := dtype_of(equation.outvars[0])) else own
        return lambda *xs: [np.asarray(compute(*xs)).astype(dtype, copy=False)]
    if not any(map(narrow, _dtypes(equation))):
        return as_written(equation)
    changes = _on_one_device(params)
    if "precision" in params:
        changes["precision"] = (jax.lax.Precision.HIGHEST,) * 2
    return lambda *xs: [*map(to_host, in_dtype(equation, xs, np.float32, **changes))]


def as_written(equation: Any) -> Kernel:
    """It takes operands in the program's own dtypes."""
    op, params, dtypes = equation.primitive.name, equation.params, _dtypes(equation)
    if op == "bitcast_convert_type" and _suits_numpy(equation) and _is_of_one_width(dtypes):
        return lambda x: [x.view(dtypes[1])]
    if op == "reduce_precision" and (params["exponent_bits"], params["mantissa_bits"]) == (8, 7):
        return lambda x: [x.astype(jnp.bfloat16).astype(x.dtype)]
    return lambda *xs: [*map(to_host, bind(equation, [*xs], **_on_one_device(params)))]


def _is_of_one_width(dtypes: Sequence[Any]) -> bool:
    return len({jax.dtypes.itemsize_bits(dtype) for dtype in dtypes}) == 1


def _on_one_device(params: dict[str, Any]) -> dict[str, Any]:
    return {name: None for name in ("sharding", "out_sharding") if name in params}
