"""A loss that was written for one device, with each use of a weight made by `sharded_use`.

All else is left to the partitioner, so it may mix rows, draw random numbers or constrain shardings.
Inside a `shard_map`, the uses are only given their random keys.
"""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from jaxprec.dtypes import is_narrow
from jaxprec.matmul.dither import Draws
from jaxprec.matmul.weight import Prepared
from jaxprec.nn.frozen import trainable
from jaxprec.parallel.per_device import is_one_device
from jaxprec.programs.bodies import scan_counts
from jaxprec.programs.edits import Editor, Place
from jaxprec.programs.interpreter import is_float
from jaxprec.programs.marked import marked_p, marking
from jaxprec.programs.replay import bind
from jaxprec.sharding.origins import Origin, Origins, View, may_be_data
from jaxprec.sharding.parameters import Path
from jaxprec.sharding.quantized_ahead import can_quantize_ahead, quantize_ahead
from jaxprec.sharding.sharded_use import ShardedUse, broadcast
from jaxprec.sharding.trees import tree_path
from jaxprec.sharding.uses import Matmul, use_of

_BROADCASTING = {"add", "add_any", "sub", "mul", "div", "max", "min", "pow"}
_PRODUCT = "jaxprec_sharded_product"


class _Site(NamedTuple):
    """Attributes:

    position: Of the weight among the equation's operands.
    use: None if the weight is only broadcast.
    """

    position: int
    use: ShardedUse | None = None
    view: View | None = None


class TracedLoss(Editor):
    """Call it with the inputs of `program`, of which only the trained ones may change."""

    def __init__(
        self,
        program: Any,
        inputs: Sequence[Any],
        origins: Sequence[Origin],
        grad_dtype: DTypeLike,
        draws: Mapping[int, Draws] | None = None,
    ):
        """It quantizes the weights now, for every call. `draws` are those of some inputs."""
        self._program, self._grad_dtype = program, grad_dtype
        operands = Origins(program, origins).operands
        if is_local := jax.sharding.get_abstract_mesh().manual_axes:
            operands = {at: x for at, x in operands.items() if draws and x[0].primitive is marked_p}
        found = {place: self._site(*operands[place]) for place in operands}
        self._sites = {place: site for place, site in found.items() if site}
        super().__init__(self._sites)
        self._ahead: dict[Place, tuple[Prepared | None, Draws | None]] = {}
        quantized = functools.cache(lambda use, view: quantize_ahead(use, _whole(view, inputs)))
        for place, (_, sharded, view) in self._sites.items():
            if not (sharded and view and isinstance(use := sharded.use, Matmul)):
                continue
            prepared = quantized(use, view) if can_quantize_ahead(use) and not is_local else None
            own = (draws or {}).get(view.input) if use.fn.takes_key else None
            if prepared or own:
                self._ahead[place] = prepared, own and _draws_of(view, inputs, own)

    def __call__(self, *inputs: Any) -> list[Any]:
        return self.run(self._program, *inputs)

    def _site(self, equation: Any, origins: list[Origin]) -> _Site | None:
        name, avals = equation.primitive.name, [x.aval for x in equation.invars]
        if not equation.outvars or not is_float(getattr(equation.outvars[0].aval, "dtype", None)):
            return None
        result = equation.outvars[0].aval

        def used(position: int) -> _Site | None:
            use, weight = use_of(equation, position), origins[position]
            view = None if weight.is_data else weight.view
            return _Site(position, ShardedUse(use, result, self._grad_dtype), view) if use else None

        if equation.primitive is marked_p:
            site = used(1)
            is_matmul = site and site.use and isinstance(site.use.use, Matmul)
            is_looked_up = origins[0].is_data and not origins[1].is_data and not is_one_device()
            return site if is_matmul or is_looked_up else None
        for position, (origin, aval) in enumerate(zip(origins, avals, strict=True)):
            if not (origin.is_trained and is_float(getattr(aval, "dtype", None))):
                continue
            # JAX's own sum is right if it is FP32, and is meant to cross the wire so or not at all.
            if not is_narrow(aval.dtype) and (is_one_device() or not is_narrow(self._grad_dtype)):
                continue
            meets_rows = origin.is_weight and len(avals) == 2 and origins[1 - position].is_data
            if name == "broadcast_in_dim" or name in _BROADCASTING:
                if not _is_given_to_rows(equation, aval, origin, meets_rows):
                    continue
                # A broadcast factor would be kept for the backward pass, at its full size.
                return used(position) if name == "mul" else _Site(position)
            if meets_rows and (site := used(position)):
                return site
        return None

    def edit(self, equation: Any, inputs: list[Any]) -> Sequence[Any]:
        place, result = self.place(equation), equation.outvars[0].aval
        (position, sharded, _), inputs = self._sites[place], [*map(jnp.asarray, inputs)]
        w = inputs[position]
        if sharded:
            y = sharded(inputs[1 - position], w, *self._ahead.get(place, ()))
            return [checkpoint_name(y, _PRODUCT) if sharded.use.is_product else y]
        if equation.primitive.name == "broadcast_in_dim":
            dims = tuple(equation.params["broadcast_dimensions"])
            return [broadcast(result, dims, self._grad_dtype, w)]
        inputs[position] = broadcast(result, tuple(range(w.ndim)), self._grad_dtype, w)
        return bind(equation, inputs)

    def _scan(self, equation: Any, inputs: list[Any]) -> Sequence[Any]:
        """It also takes a slice of what was made ahead for each stack of weights."""
        (fixed, carried), params = scan_counts(equation), equation.params
        here = self.place(equation)
        views: Any = {place: self._sites[place].view for place in self._ahead}
        stacks = [
            at for at, view in views.items() if here in view.scans and here == at[-len(here) :]
        ]

        def step(carry: list[Any], slices: tuple) -> tuple[list[Any], list[Any]]:
            inner = copy.copy(self)
            inner._ahead = self._ahead | dict(zip(stacks, slices[1], strict=True))
            results = inner._body(equation, params["jaxpr"])(*inputs[:fixed], *carry, *slices[0])
            return results[:carried], results[carried:]

        slices = inputs[fixed + carried :], [self._ahead[place] for place in stacks]
        options = {name: params[name] for name in ("length", "reverse", "unroll")}
        last, stacked = lax.scan(step, inputs[fixed : fixed + carried], slices, **options)
        return [*last, *stacked]

    def _remat(self, equation: Any, inputs: list[Any]) -> Sequence[Any]:
        params = equation.params
        is_hidden = not (is_one_device() or jax.sharding.get_abstract_mesh().explicit_axes)
        if params["differentiated"] or params["policy"] is None or not is_hidden:
            return super()._remat(equation, inputs)
        body, policy = self._body(equation, params["jaxpr"]), _seeing_products(params["policy"])
        return jax.checkpoint(body, prevent_cse=params["prevent_cse"], policy=policy)(*inputs)


def call_traced(
    fn: Callable, model: nnx.Module, rows: Any, draws: Mapping[Path, Draws], grad_dtype: DTypeLike
) -> Any:
    """`fn(model, rows)` on a copy, as a `TracedLoss`. `draws` are those of some parameters."""
    graphdef, trained, state = nnx.split(model, trainable, ...)  # type: ignore[misc]

    def pure(trained: nnx.State, state: nnx.State, rows: Any) -> Any:
        return fn(nnx.merge(graphdef, trained, state, copy=True), rows)

    with marking():
        program, shapes = jax.make_jaxpr(pure, return_shape=True)(trained, state, rows)
    origins = [Origin(is_trained=True) for _ in jax.tree.leaves(trained)]
    origins += [Origin() for _ in jax.tree.leaves(state)]
    origins += [Origin(is_data=may_be_data(x)) for x in jax.tree.leaves(rows)]
    # Each path runs from the pair, through the model, to its Variable's array.
    paths = (tree_path(path[1:-1]) for path, _ in jax.tree.leaves_with_path((trained, state)))
    by_input = {at: draws[path] for at, path in enumerate(paths) if path in draws}
    inputs = jax.tree.leaves((trained, state, rows))
    results = TracedLoss(program, inputs, origins, grad_dtype, by_input)(*inputs)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _is_given_to_rows(equation: Any, aval: Any, origin: Origin, meets_rows: bool) -> bool:
    """Whether an operand is broadcast along what may be the batch."""
    result = equation.outvars[0].aval
    dims = equation.params.get("broadcast_dimensions", range(aval.ndim))
    if aval.size == result.size:
        return False
    if origin.is_data:
        # Such as the embeddings of positions that came as an argument.
        gains_rows = result.shape[0] > 1 and (0 not in dims or aval.shape[0] == 1)
        return gains_rows and is_narrow(aval.dtype)
    return meets_rows or equation.primitive.name == "broadcast_in_dim"


def _draws_of(view: View, inputs: Sequence[Array], draws: Draws) -> Draws:
    """As `_whole`. Each slice of a user's own stack is a layer, and a `Run`'s have their keys."""
    lengths = iter(jax.eval_shape(lambda: _whole(view, inputs)).shape)
    keyed = draws.key.ndim - 1
    for step in view.steps:
        if isinstance(step, tuple):
            length, keyed = next(lengths), keyed - 1
            draws = draws.scanned(length) if keyed < 0 else draws
        elif step.primitive.name == "slice":
            draws = draws.sliced(*step.params["start_indices"])
    return draws


def _whole(view: View, inputs: Sequence[Array]) -> Array:
    """What the view is at every step of its scans, stacked."""
    value, stacked = inputs[view.input], 0
    for step in view.steps:
        if isinstance(step, tuple):
            stacked += 1
            continue
        fn: Callable = functools.partial(_on, step)
        for _ in range(stacked):
            fn = jax.vmap(fn)
        value = fn(value)
    return value


def _on(equation: Any, x: Array) -> Array:
    return bind(equation, [x])[0]


@functools.cache
def _seeing_products(policy: Callable) -> Callable:
    """A policy such as `dots_saveable` cannot see a product that the partitioner calls back for."""

    def wrapped(primitive: Any, *avals: Any, **params: Any) -> Any:
        if primitive.name == "name" and params["name"] == _PRODUCT:
            plain = (((), ()), ((), ()))
            return policy(lax.dot_general_p, *avals, *avals, dimension_numbers=plain)
        return policy(primitive, *avals, **params)

    return wrapped
