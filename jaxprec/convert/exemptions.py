"""Which of a model's layers a format must not reach. It is the same for NNX and for Linen."""

import collections
import dataclasses
import re
import statistics
from collections.abc import Collection, Mapping
from typing import Any, Literal

import jax.numpy as jnp

from jaxprec.convert.report import Path, path_name
from jaxprec.dtypes import is_narrow
from jaxprec.policy import LayerPrecision, Policy, covers

Kind = Literal["dense", "norm", "attention", "unquantized"]

HEAD_NAMES = frozenset({"head", "lm_head"})
NO_LIST = (
    "The policy exempts first or last layers, but the model has no list of layers in which to "
    'count them. Name them in the policy instead, as in overrides={"layers_0": "bf16"}.'
)


@dataclasses.dataclass(frozen=True)
class Authored:
    """The dtype in which a dense layer's author has it compute."""

    dtype: jnp.dtype
    is_explicit: bool
    """Whether that is its `dtype`, and not just its parameters'."""

    @classmethod
    def of(cls, dtype: Any, param_dtype: Any) -> "Authored":
        return cls(jnp.dtype(param_dtype if dtype is None else dtype), dtype is not None)

    @property
    def rank(self) -> tuple[int, bool]:
        return (0, False) if is_narrow(self.dtype) else (self.dtype.itemsize, self.is_explicit)


@dataclasses.dataclass(frozen=True)
class Dense:
    """What is known of a dense layer.

    Attributes:
      features: The size of its output's last axis.
      is_stacked: Whether it stands for several layers, under a scan or a vmap.
    """

    authored: Authored
    features: int | None
    is_stacked: bool


@dataclasses.dataclass(frozen=True)
class Rule:
    """The precision of a layer's own code, which autocast applies.

    Attributes:
      exempt: That of an output head or an attention core in it.
      vocabularies: The widths that give an output head away.
    """

    usual: LayerPrecision
    exempt: LayerPrecision
    vocabularies: frozenset[int]


@dataclasses.dataclass(frozen=True)
class Exemptions:
    """What a policy must know of a whole model to set one layer's precision.

    Attributes:
      head: The layer that is taken for the output head, where none has that name.
      wide: The dense layers that the author made wider than the others, with their dtypes.
      ends: The first and the last layers.
      vocabularies: The embeddings' numbers of rows.
      routers: The dense layers whose results choose experts, where a trace has shown that.
    """

    head: Path | None = None
    wide: frozenset[tuple[Path, jnp.dtype]] = frozenset()
    ends: frozenset[Path] = frozenset()
    vocabularies: frozenset[int] = frozenset()
    routers: frozenset[Path] = frozenset()

    def rule(self, policy: Policy, path: Path, kind: Kind) -> Rule:
        usual, is_wide = self.precision(policy, path, kind), self.own_dtype(path, kind) is not None
        exempt = usual if is_wide else policy.at(path_name(path), exempt=True)
        return Rule(usual, exempt, self.vocabularies)

    def precision(self, policy: Policy, path: Path, kind: Kind) -> LayerPrecision:
        if (own := self.own_dtype(path, kind)) is not None:
            return LayerPrecision(own, "native")
        if path in self.routers:
            return LayerPrecision(jnp.dtype(jnp.float32), "native")
        exempt = (
            kind not in ("dense", "norm")
            or path == self.head
            or not HEAD_NAMES.isdisjoint(path)
            or any(path[: len(prefix)] == prefix for prefix in self.ends)
        )
        return policy.at(path_name(path), exempt=exempt)

    def own_dtype(self, path: Path, kind: Kind) -> jnp.dtype | None:
        """That of a layer which stays wide. Attention does so with its projections."""
        return dict(self.wide).get((*path, "query") if kind == "attention" else path)

    def note(self, path: Path) -> str | None:
        if path in self.routers:
            return "taken for a router"
        return "taken for the output head" if path == self.head else None


def describe_wide(layer: Any, dtype: jnp.dtype) -> str:
    return f"{type(layer).__name__}, which is {dtype}, wider than the model's other dense layers"


def find_wide(dense: Mapping[Path, Dense], policy: Policy) -> frozenset[tuple[Path, jnp.dtype]]:
    """Those wider than most, and those whose `dtype` is wide where any other's is narrow."""
    ranks = {path: layer.authored.rank for path, layer in dense.items()}
    usual = statistics.median_low(ranks.values() or [(0, False)])
    if (0, False) in ranks.values():
        usual = min(usual, (4, False))
    wide = {path for path, rank in ranks.items() if rank > usual}
    for pattern in policy.overrides:
        covered = {path for path in dense if covers(pattern, path_name(path))}
        # An override for a whole block, such as "bf16" in place of FP8, is not meant for them.
        if all(ranks[path] > usual for path in covered):
            wide -= covered
    # Under an FP32 policy there is nothing to keep them from.
    return frozenset(
        (path, dense[path].authored.dtype)
        for path in wide
        if policy.at(path_name(path)) != (dense[path].authored.dtype, "native")
        or policy.param_dtype != jnp.float32
    )


def find_head(dense: Mapping[Path, Dense], vocabularies: Collection[int]) -> Path | None:
    """The last layer as wide as a vocabulary, and in no scan. One in every block comes last."""

    def place(path: Path) -> tuple:
        return re.sub(r"\d+", "", path_name(path[:-1])), path[-1:]

    found = [at for at, x in dense.items() if x.features in vocabularies and not x.is_stacked]
    counts = collections.Counter(map(place, found))
    found = [path for path in found if counts[place(path)] == 1] or found
    return found[-1] if found else None


def find_ends(
    dense: Mapping[Path, Dense],
    policy: Policy,
    head: Path | None,
    stacks: Mapping[Path, int],
    attentions: Collection[Path],
    with_matrices: Collection[Path] = (),
) -> frozenset[Path] | None:
    """The first and last entries of each of `stacks`, and of each other outermost list of blocks.

    None if they cannot be told. `with_matrices` are the layers that hold a matrix themselves.
    """
    bare = Dense(Authored.of(None, jnp.float32), None, is_stacked=False)
    dense = {**dense, **{(*path, "kernel"): bare for path in with_matrices}}
    first, last = policy.exempt_first_layers, policy.exempt_last_layers
    if not (first or last):
        return frozenset()
    paths = [
        path
        for path in dense
        if path != head
        and HEAD_NAMES.isdisjoint(path)
        and not any(path[: len(stack)] == stack for stack in stacks)
    ]
    found = [
        entries
        for entries in _outermost_lists(paths, 0)
        if not any(stack[: len(entry)] == entry for entry in entries for stack in stacks)
    ]
    blocks = [[(*stack, index) for index in range(length)] for stack, length in stacks.items()]
    blocks += [
        entries
        for entries in found
        if not all(entry in dense or entry in attentions for entry in entries)
    ]
    # Bare layers in a list of another length are no blocks, but the parts of a projection.
    lengths = {len(entries) for entries in blocks or found}
    lists = blocks + [entries for entries in found if len(entries) in lengths]
    counted = {entry for entries in lists for entry in entries}
    if (
        not lists
        # `Dense_0` to `Dense_7` beside four attention layers do not show where a block ends.
        or (not blocks and len(lengths) > 1 and any(isinstance(at[-1], str) for at in counted))
        # The layers of a scan share one precision.
        or any(
            dense[path].is_stacked and not _has_own_entry(path, counted, dense) for path in paths
        )
    ):
        return None
    return frozenset(
        entry
        for entries in lists
        for index, entry in enumerate(entries)
        if index < first or index >= len(entries) - last
    )


def einsum_features(equation: str | None, kernel_shape: Any) -> int | None:
    """The size of the result's last axis, if that is one of the kernel's."""
    operands, _, result = (equation or "").replace(" ", "").partition("->")
    sizes = dict(zip(operands.partition(",")[2][::-1], kernel_shape[::-1], strict=False))
    return sizes.get(result[-1:])


def _has_own_entry(path: Path, entries: Collection[Path], dense: Mapping[Path, Dense]) -> bool:
    """Whether a stacked layer lies in a block that is itself no stack, as experts do."""
    return any(
        path[: len(entry)] == entry
        and any(at[: len(entry)] == entry and not layer.is_stacked for at, layer in dense.items())
        for entry in entries
    )


def _outermost_lists(paths: list[Path], depth: int) -> list[list[Path]]:
    """The entries that hold any of `paths`, which agree up to `depth`. `block_3` is one, too."""
    below = collections.defaultdict(list)
    for path in paths:
        if len(path) > depth:
            below[path[: depth + 1]].append(path)
    numbered = collections.defaultdict(list)
    for entry in below:
        if match := re.fullmatch(r"(.*_)?(\d+)", str(entry[-1])):
            numbered[match[1]].append((int(match[2]), entry))
    lists = []
    for stem, pairs in numbered.items():
        entries = [entry for _, entry in sorted(pairs)]
        # One alone may only wrap the list: `Encoder_0`, or a Sequential within a Sequential.
        inner = {path_name(path[depth + 1 : depth + 2]) for path in below[entries[0]]}
        if len(entries) > 1 or not (stem or all(x == "layers" or x.isdigit() for x in inner)):
            lists.append(entries)
    counted = {entry for entries in lists for entry in entries}
    for entry, inside in below.items():
        if entry not in counted:
            lists += _outermost_lists(inside, depth + 1)
    return lists
