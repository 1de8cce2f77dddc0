"""A dry run of a Linen module, which makes its layers only when it is called."""

import contextlib
import dataclasses
import uuid
from collections.abc import Callable
from typing import Any

import flax
import jax
import numpy as np
from flax import linen

from jaxprec.convert import exemptions, own_code, report, routers, scanned
from jaxprec.convert.exemptions import Authored, Dense, Exemptions
from jaxprec.convert.report import Conversion, Path, path_name
from jaxprec.linen.interceptor import (
    DENSE,
    Attention,
    Interceptor,
    Plan,
    has_own_code,
    is_known,
    is_listed,
    kind,
    obstacle,
    own_params,
)
from jaxprec.policy import LayerPrecision, Policy
from jaxprec.programs import marks

_NEEDS_VALUES = (jax.errors.JAXTypeError, jax.errors.JAXIndexError, flax.errors.JaxTransformError)


def survey(
    policy: Policy, method: Callable, module: linen.Module, args: tuple, options: dict
) -> "Survey":
    """Trace a call on a copy of the bound `module`, until the plan for it holds."""
    plan = Plan()
    while True:
        found = Survey(policy, plan)
        try:
            found.trace(method, module, args, options)
        except TypeError as error:
            if not report.is_carry_error(error):
                raise
            if plan.keeps_dtypes:
                raise report.carry_error(error) from error
            plan = dataclasses.replace(plan, keeps_dtypes=True)
            continue
        found.plan = dataclasses.replace(plan, exemptions=found.find_exemptions())
        # Other dtypes may break another loop.
        exempt = found.plan.exemptions
        changes_dtypes = bool(exempt.wide or exempt.routers) or policy.exempt_dtype is not None
        overrides: Any = policy.overrides.values()
        changes_dtypes |= any(x.get("dtype", policy.dtype) != policy.dtype for x in overrides)
        if not changes_dtypes or plan.exemptions != Exemptions() or found.plan == plan:
            return found
        plan = found.plan


class Survey(Interceptor):
    """Notes the layers that a call meets.

    Attributes:
      has_ends: Whether the first and last layers could be told.
    """

    def __init__(self, policy: Policy, plan: Plan):
        super().__init__(policy, plan)
        self.has_ends = True
        self._modules: dict[Path, Any] = {}
        self._called: set[Path] = set()
        self._with_params: set[Path] = set()
        self._with_matrices: set[Path] = set()
        self._shapes: dict[Path, tuple[str, scanned.Shape]] = {}
        self._equations: dict[Path, str] = {}
        self._given: dict[Path, Any] = {}
        self._lengths: dict[Path, int] = {}
        self._routers: set[Path] = set()

    def trace(self, method: Callable, module: linen.Module, args: tuple, options: dict) -> None:
        scope: Any = module.scope

        def call(copy: Any) -> None:
            root = module.clone(parent=copy, _deep_clone=True)
            self.run(self._declare_and(method), root, args, options)
            params = flax.traverse_util.flatten_dict(root.variables.get("params", {}))
            self._lengths = {
                path: scanned.stack_length(_shape(params.get((*path, name))), shape)
                for path, (name, shape) in self._shapes.items()
            }

        def dry_run() -> None:
            rngs = dict.fromkeys(["params", *scope.rngs], jax.random.key(0))
            # The flag keeps `linen.jit` from answering from its cache, which would hide layers.
            flags = {**scope.flags, "jaxprec_survey": uuid.uuid4().hex}
            mutable = flax.core.scope.union_filters(scope.mutable, "params")
            flax.core.apply(call, mutable, flags)(variables, rngs=rngs)

        variables = module.variables
        try:
            with routers.plain_matmuls():
                program = jax.make_jaxpr(dry_run)()
        except _NEEDS_VALUES:  # Eager code may branch on a value.
            return dry_run()
        for site in routers.find_routers(program, {}) if routers.may_route(program) else ():
            paths = (mark for mark in own_code.marks_at(site) if isinstance(mark, tuple))
            self._routers.add(next(paths, ()))

    def precision(self, module: linen.Module) -> LayerPrecision:
        precision = super().precision(module)
        self._given[self.path_of(module)] = precision.dtype
        return precision._replace(matmul="native")

    def call_method(self, call: Callable, args: tuple, options: dict, context: Any) -> Any:
        module = context.module
        path = self.path_of(module)
        # To check a `setup`, Flax runs it and a lambda on a copy that has lost its path.
        if context.method_name in ("setup", "<lambda>"):
            return super().call_method(call, args, options, context)
        self._declare(module)
        self._called.add(path)
        try:
            with marks.marked_as(path):
                result = super().call_method(call, args, options, context)
        finally:
            params = module.variables.get("params", {})
            if own := own_params(module):
                self._with_params.add(path)
            if len(_shape(own)) > 1 and not (is_known(module) or own_code.casts_like_flax(module)):
                self._with_matrices.add(path)
        if arrays := {name: _shape(x) for name, x in params.items() if not hasattr(x, "keys")}:
            self._shapes[path] = max(arrays.items(), key=lambda pair: len(pair[1]))
        if isinstance(module, linen.Einsum) and context.method_name == "__call__":
            given = (module.einsum_str, options.get("einsum_str"), *args[1:2])
            self._equations[path] = next((x for x in given if isinstance(x, str)), "")
        return result

    def find_exemptions(self) -> Exemptions:
        modules = self._in_order()
        dense = {
            path: self._dense(path, module)
            for path, module in modules.items()
            if isinstance(module, DENSE) and not obstacle(module)
        }
        attentions = [path for path, module in modules.items() if isinstance(module, Attention)]
        embeddings = (x for x in modules.values() if isinstance(x, linen.Embed))
        head, vocabularies = None, frozenset(x.num_embeddings for x in embeddings)
        if all(map(exemptions.HEAD_NAMES.isdisjoint, modules)):
            head = exemptions.find_head(
                {path: layer for path, layer in dense.items() if path[:-1] not in attentions},
                vocabularies,
            )
        policy, stacked = self.policy, scanned.count_layers(modules, self._lengths, {})[0]
        known = Exemptions(head, vocabularies=vocabularies)
        if policy.overrides or policy.exempt_first_layers or policy.exempt_last_layers:
            outline = exemptions.outline_of(modules)
            known = dataclasses.replace(known, outline=outline, stacked=frozenset(stacked.items()))
        bare = self._with_matrices
        ends = exemptions.find_ends(dense, policy, head, {}, attentions, stacked, bare)
        self.has_ends = ends is not None
        wide, found = exemptions.find_wide(dense, policy, known), self._routers & {*dense}
        return dataclasses.replace(
            known, wide=wide, ends=ends or frozenset(), routers=frozenset(found)
        )

    def conversion(self) -> Conversion:
        found, exempt = Conversion({}, {}), self.plan.exemptions
        for path in filter(self._called.__contains__, self._in_order()):
            name, module = path_name(path), self._modules[path]
            if why := obstacle(module):
                found.unchanged[name] = f"{type(module).__name__}, {why}"
            elif (own := exempt.own_dtype(path, kind(module))) is not None:
                found.unchanged[name] = exemptions.describe_wide(module, own)
            elif is_listed(module):
                precision = exempt.precision(self.policy, path, kind(module))
                notes = [exempt.note(path), self._describe_cast(path)]
                notes += [report.THROUGH_AUTOCAST] * has_own_code(module)
                is_dense = report.uses_format(module, kind(module))
                found.changed[name] = report.describe(module, precision, is_dense, *notes)
        return found

    def unmatched(self) -> str | None:
        paths = [path for path, x in self._modules.items() if is_listed(x) and not obstacle(x)]
        return report.unmatched(self.policy, paths, self.plan.exemptions.reaches)

    def warn(self, is_initializing: bool) -> None:
        found, named = self.conversion(), {path_name(path): path for path in self._modules}
        report.warn_of_unchanged(
            {
                name: why
                for name, why in found.unchanged.items()
                if obstacle(self._modules[named[name]])
            }
        )
        if is_initializing:
            casts = {
                name: how for name in found.changed if (how := self._describe_cast(named[name]))
            }
            report.warn_of_casts(casts, self.policy)

    def _describe_cast(self, path: Path) -> str | None:
        module = self._modules[path]
        if path not in self._with_params or not (
            is_known(module) or own_code.casts_like_flax(module)
        ):
            return None
        before = getattr(self._author(path), "param_dtype", self.policy.param_dtype)
        return report.describe_cast([before], self.policy.param_dtype)

    def _declare_and(self, method: Callable) -> Callable:
        def call(root: linen.Module, /, *args: Any, **options: Any) -> None:
            method(root, *args, **options)
            self._declare_below(root)

        return call

    def _declare(self, module: linen.Module) -> None:
        self._modules.setdefault(self.path_of(module), module)

    def _declare_below(self, module: Any) -> None:
        """The layers that `setup` makes count too, or each method would have a plan of its own."""
        self._declare(module)
        # The parameters of a scan or a vmap do not fit outside it.
        with contextlib.suppress(flax.errors.FlaxError):
            module._try_setup()
        for child in list(module._state.children.values()):
            if isinstance(child, linen.Module) and not hasattr(type(child), "_unconverted"):
                self._declare_below(child)

    def _in_order(self) -> dict[Path, Any]:
        """Each module's layers together, in the order in which it made them."""
        seen = {path: index for index, path in enumerate(self._modules)}

        def place(path: Path) -> tuple[int, int]:
            parent = self._modules.get(path[:-1])
            made = list(parent._state.children) if parent else []
            return made.index(path[-1]) if path[-1] in made else len(made), seen.get(path, 0)

        def places(path: Path) -> list[tuple[int, int]]:
            return [place(path[: depth + 1]) for depth in range(len(path))]

        return {path: self._modules[path] for path in sorted(self._modules, key=places)}

    def _dense(self, path: Path, module: Any) -> Dense:
        if isinstance(module, linen.Einsum):
            equation = self._equations.get(path, module.einsum_str)
            features = exemptions.einsum_features(equation, module.shape)
        else:
            features = int(np.atleast_1d(module.features)[-1])
        author = self._author(path)
        is_stacked = bool(self._lengths.get(path))
        return Dense(Authored.of(author.dtype, author.param_dtype), features, is_stacked)

    def _author(self, path: Path) -> Any:
        """The layer, or the parent whose dtypes it got after the policy had set them."""
        module, parent = self._modules[path], self._modules.get(path[:-1])
        if not path or parent is None or obstacle(parent) or not is_known(parent):
            return module
        is_given = module.dtype is not None and module.dtype is self._given.get(path[:-1])
        return self._author(path[:-1]) if is_given else module


def _shape(arrays: Any) -> scanned.Shape:
    """Of an array, of one in a box with the names of its axes, or of that with the most axes."""
    return max(map(np.shape, jax.tree.leaves(arrays)), key=len, default=())
