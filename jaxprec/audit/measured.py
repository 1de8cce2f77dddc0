"""An output that was measured to be wrong is a finding, whether or not a rule knows why."""

import math
from collections.abc import Iterator, Mapping, Sequence

from jaxprec.audit.graph import Node, upstream
from jaxprec.audit.report import Finding, describe_error
from jaxprec.audit.rules.common import Hit
from jaxprec.audit.widen import Measured

RULE = "measured-error"
# Sound BF16 models and their gradients are a few percent from FP32, and FP8 ones five times that.
_LIMIT, _LIMIT_IN_A_FORMAT = 0.1, 0.5


def unexplained_errors(
    measured: Measured, outputs: Mapping[str, Node], findings: Sequence[Finding]
) -> Iterator[Hit]:
    """For each output beyond the limit that depends on no line of `findings`."""
    limit = _LIMIT_IN_A_FORMAT if measured.is_quantized else _LIMIT
    for name, error in sorted(measured.errors.items(), key=lambda item: -item[1]):
        if name not in outputs or name in measured.only_noise or error <= limit:
            continue
        # Whoever waives a rounding has not accepted a NaN.
        causes = {(f.file, f.line) for f in findings if math.isfinite(error) or not f.waiver}
        history = upstream([outputs[name]], lambda node: True) if causes else ()
        if any(node.site.users[:2] in causes for node in history):
            continue
        yield Hit(
            outputs[name].site,
            f"Measured against FP32, {describe_error(name, error)}. The limit is {limit:.0%}, and "
            "no other rule knows the cause, which is on this line or before it.",
            "Audit parts of the function until the error appears, and compute that part in FP32. "
            "A difference of two large narrow values is a common cause.",
        )
