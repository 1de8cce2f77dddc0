"""What a policy says of each site of one program."""

import re
from collections.abc import Iterable, Sequence

import jax.numpy as jnp

from jaxprec.convert.autocast.roles import Site
from jaxprec.convert.exemptions import Authored, Dense, find_ends
from jaxprec.convert.report import Path
from jaxprec.errors import InputError, suggest
from jaxprec.policy import LayerPrecision, Policy, covers


def names_scope(pattern: str, scope: str) -> bool:
    """At any depth, since the outermost scopes are often a library's."""
    return bool(scope) and covers(f"**/{pattern.strip('/')}", scope)


class Choice:
    """Refuses a policy that asks for what the program does not have."""

    def __init__(self, policy: Policy, exempt: Sequence[str], sites: Sequence[Site]):
        self._policy, self._exempt = policy, exempt
        self._plain = Policy(
            dtype=policy.dtype, matmul=policy.matmul, exempt_dtype=policy.exempt_dtype
        )
        self._ends = _ends(policy, sites)
        names = [name for site in sites for name in (*site.weights, site.scope) if name]
        for pattern in policy.overrides:
            if not any(_overrides(pattern, site) for site in sites):
                raise unmatched("The policy's path", pattern, "matmul", names)

    def __call__(self, site: Site) -> LayerPrecision | None:
        if any(names_scope(pattern, name) for pattern in self._exempt for name in site.weights):
            return None
        # A convolution has no format, but is no more exempt than the layers beside it.
        is_exempt = site.kind not in ("weight", "convolution") or site.weight in self._ends
        precision = self._plain.at("", exempt=is_exempt)
        for pattern, changes in self._policy.overrides.items():
            if _overrides(pattern, site):
                precision = precision._replace(**changes)  # type: ignore[arg-type]
        return precision


def unmatched(what: str, pattern: str, thing: str, names: Iterable[str]) -> InputError:
    hint = suggest(pattern, [*dict.fromkeys(names)][:200])
    return InputError(f"{what} {pattern!r} matches no {thing}'s weight or named scope. {hint}")


def _overrides(pattern: str, site: Site) -> bool:
    return any(covers(pattern, name) for name in site.weights) or names_scope(pattern, site.scope)


def _ends(policy: Policy, sites: Sequence[Site]) -> set[str]:
    """The weights of the first and the last layers, where the policy exempts any."""
    if not (policy.exempt_first_layers or policy.exempt_last_layers):
        return set()
    layers = [site for site in sites if site.kind in ("weight", "convolution") and site.weight]
    names = {part for site in layers for part in str(site.weight).split("/")}

    def path_of(weight: str) -> Path:
        # Haiku numbers all but the first.
        parts = [
            f"{x}_0" if f"{x}_1" in names and f"{x}_0" not in names else x
            for x in weight.split("/")
        ]
        return tuple(parts if re.fullmatch(r"(.*_)?\d+", parts[-1]) else parts[:-1])

    paths = {str(site.weight): path_of(str(site.weight)) for site in layers}
    authored = Authored.of(None, jnp.float32)
    dense = {paths[str(site.weight)]: Dense(authored, None, _is_scanned(site)) for site in layers}
    if (ends := find_ends(dense, policy, None, {}, ())) is None:
        raise InputError(
            "The policy exempts first or last layers, but the weights have no numbered list of "
            "layers in which to count them, or else the layers share one scan. Name them instead, "
            'as in overrides={"layers/0": "bf16"}, and run those outside the scan.'
        )
    return {name for name, path in paths.items() if any(path[: len(x)] == x for x in ends)}


def _is_scanned(site: Site) -> bool:
    """Whether each trip of a loop has its own part of the weight."""
    value = site.value.inputs[site.side or 0]
    while value.op not in ("moved", "dynamic_slice") and value.inputs and value.op != "carry":
        value = value.inputs[0]
    return value.op == "dynamic_slice" or (
        value.op == "moved" and value.origin[0].primitive.name == "scan"
    )
