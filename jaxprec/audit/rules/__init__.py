"""The rules. Each reads a graph and yields a `Hit` for each place that breaks it."""

from jaxprec.audit.rules import collectives, fp8, rope, routing, scatter, state, statistics, stored

RULES = {
    "narrow-rope": rope.find,
    "narrow-scatter": scatter.find,
    "narrow-softmax": statistics.find_softmax,
    "narrow-variance": statistics.find_variance,
    "narrow-routing": routing.find,
    "narrow-accumulator": state.find_accumulators,
    "narrow-update": state.find_updates,
    "narrow-input": stored.find,
    "unsaturated-fp8": fp8.find,
    "narrow-collective": collectives.find,
}
