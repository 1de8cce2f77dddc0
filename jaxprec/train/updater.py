"""An optimizer, shown the parameters as a loop on one device would show them."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

from jaxprec.sharding.layout import Layout
from jaxprec.sharding.roles import parameter_roles
from jaxprec.sharding.trees import Tree, split_model

Optimizer: TypeAlias = optax.GradientTransformation | Callable[[Tree], optax.GradientTransformation]
"""An optax optimizer, or a function that makes one from the parameters' roles."""


class Elementwise(optax.GradientTransformationExtraArgs):
    """An optimizer that can work on padded shards as they lie, with no collective.

    Its `update` is given the gradients' `norm`, and scales them by a function of it. Nothing else
    in it looks across elements.
    """


class Bounded(Elementwise):
    """One whose update and state are known to be finite whenever the gradients' norm is."""


class Updater:
    """Its arguments and results are as a step stores them: nested dicts, padded for the mesh."""

    def __init__(self, optimizer: Optimizer, model: nnx.Module, layout: Layout):
        """`model` is abstract."""
        self._optimizer = optimizer(parameter_roles(model)) if callable(optimizer) else optimizer
        self._layout, self.is_bounded = layout, isinstance(self._optimizer, Bounded)
        params, state = split_model(model)[0], nnx.state(model, nnx.Param)
        if not isinstance(self._optimizer, Elementwise):
            params = _first_taken(self._optimizer, [params, _without_variables(state), state])
        shapes = jax.eval_shape(self._optimizer.init, params)
        self._params, self._state = jax.tree.structure(params), jax.tree.structure(shapes)
        self._stored = jax.tree.structure(_without_variables(shapes))

    def init(self, params: Tree) -> Any:
        if isinstance(self._optimizer, Elementwise):
            return self._optimizer.init(params)
        state = self._optimizer.init(_into(self._params, self._layout.trim(params)))
        return self._layout.pad(_into(self._stored, state))

    @jax.named_scope("optimizer")
    def apply(self, params: Tree, state: Any, gradients: Tree, norm: Array) -> tuple[Tree, Any]:
        """The parameters and the state after an update."""
        layout = self._layout
        if isinstance(self._optimizer, Elementwise):
            updates, state = self._optimizer.update(gradients, state, params, norm=norm)
            return layout.zero_padding(optax.apply_updates(params, updates)), state
        updates, state = self._optimizer.update(
            _into(self._params, layout.trim(gradients)),
            _into(self._state, layout.trim(state)),
            _into(self._params, layout.trim(params)),
        )
        updates = layout.pad(_into(jax.tree.structure(params), updates))
        return optax.apply_updates(params, updates), layout.pad(_into(self._stored, state))

    def gated(self, gradients: Tree, norm: Array, gate: Array) -> tuple[Tree, Array]:
        """Arguments for `apply` that wait for `gate`, and are unchanged if it is true."""
        if isinstance(self._optimizer, Elementwise):
            return gradients, jnp.where(gate, norm, 1)
        return jax.tree.map(lambda g: jnp.where(gate, g, 0), gradients), norm


def _first_taken(optimizer: optax.GradientTransformation, forms: list[Any]) -> Any:
    """A mask or a tree of labels fits only the form of the parameters that it was mapped from."""
    failures = []
    for form in forms:
        try:
            jax.eval_shape(lambda x: optimizer.update(x, optimizer.init(x), x), form)
        except (ValueError, TypeError, AttributeError, LookupError) as error:
            failures.append(error)
        else:
            return form
    raise failures[0]


def _into(structure: Any, tree: Any) -> Any:
    return jax.tree.unflatten(structure, jax.tree.leaves(tree))


def _without_variables(tree: Any) -> Any:
    """Then the state holds trees of the parameters' structure, which a layout shards."""

    def is_variable(x: Any) -> bool:
        return isinstance(x, nnx.Variable)

    return jax.tree.map(lambda x: x.get_value() if is_variable(x) else x, tree, is_leaf=is_variable)
