"""The values that are FP32 under every policy, whatever their author made them."""

from collections.abc import Callable, Iterable, Sequence

from jaxprec.convert.autocast import primitives as ops
from jaxprec.convert.autocast.provenance import DATA, WEIGHTS, Provenance, is_product, source
from jaxprec.convert.autocast.roles import is_lookup, is_softmax
from jaxprec.programs.dataflow import Value, downstream, upstream
from jaxprec.programs.interpreter import is_float

SAMPLING = "top-k or sampling"

_SQUARES = ("square", "integer_pow", "pow", "abs", "mul")
_RUNNING = ("cumsum", "cumprod", "cumlogsumexp")


class Wide:
    """Marks them, each with a reason. Sums need no mark, since all of them are wide.

    Attributes:
      marked: Of a matmul among these, it is the result that is FP32.
      matmuls: Those whose operands are FP32 too.
    """

    def __init__(self, known: Provenance):
        self._known = known
        self.marked: dict[Value, str] = {}
        self.matmuls: set[Value] = set()

    def add(self, values: Sequence[Value]) -> None:
        for value in values:
            op = value.op
            if op in ops.EXPONENTIALS and is_softmax(value):
                self._with_history(value, "softmax", lambda matmul: False)
            elif op in ops.SELECTIONS:
                self._with_history(value, SAMPLING, lambda matmul: False)
            elif op in ("sin", "cos", "complex"):
                self._with_history(value, "angle", self._is_table)
            elif op in ops.EXPONENTIALS or op in _RUNNING or (op == "logistic" and _gates(value)):
                self._with_history(value, "exponential or decay", self._is_table)
            elif op in ops.SUMS:
                self._terms(value)
            elif is_lookup(value, self._known):
                self.add_casts(value.inputs[:1], "lookup's gradient")

    def add_losses(self, outputs: Iterable[Value], before_a_matmul: set[Value]) -> None:
        """All between the last matmuls and a scalar result."""
        scalars = (x for x in outputs if x.shape == () and is_float(x.dtype))
        for value in upstream(scalars, lambda x: x not in before_a_matmul and not is_product(x)):
            if value not in before_a_matmul:
                self.marked.setdefault(value, "loss")

    def add_casts(self, operands: Iterable[Value], reason: str) -> None:
        """Undoes the casts through which `operands` came."""
        for value in upstream(operands, lambda x: x.op in ops.SAME_VALUES):
            if value.op in ops.SAME_VALUES and self._known.is_weight(value):
                self.marked.setdefault(value, reason)

    def _with_history(self, last: Value, reason: str, is_part: Callable[[Value], bool]) -> None:
        """`last` and the arithmetic before it, as far back as a matmul that is not part of it."""
        known = self._known

        def passes(x: Value) -> bool:
            if x is last:
                return True
            if not is_float(x.dtype) or x in self.marked:
                return False
            if x.op == "dot_general" and is_part(x):
                self.matmuls.add(x)
                return True
            return (x.op in ops.ELEMENTWISE or x.op == "gather") and not known.is_residual(x)

        for value in [*upstream([last], passes)]:
            if is_float(value.dtype) or value is last:
                self.marked.setdefault(value, reason)

    def _is_table(self, matmul: Value) -> bool:
        """Positions times frequencies, or a running sum written as a product with ones."""
        summed, operands = matmul.params["dimension_numbers"][0][0], matmul.inputs
        if all(operands[0].shape[dim] == 1 for dim in summed):
            return True
        sources = [self._known.sources[x] & (WEIGHTS | DATA) for x in operands]
        return 0 in sources and not any(map(self._known.is_weight, operands))

    def _terms(self, total: Value) -> None:
        """The squares of a variance or a norm, and the casts that follow them."""
        between = [*upstream(total.inputs[:1], lambda x: x.op in ops.SAME_VALUES)]
        term = between[-1]
        if term.op in _SQUARES and (term.op != "mul" or len({*map(source, term.inputs)}) == 1):
            for value in between:
                self.marked.setdefault(value, "norm statistic")


def _gates(sigmoid: Value) -> bool:
    """Whether it scales what a loop carries. BF16 has nothing between 0.996 and 1."""
    after = downstream(sigmoid, lambda x: x.op in ops.SAME_VALUES or x.op == "sub")
    return any(x.op == "mul" and any(source(y).op == "carry" for y in x.inputs) for x in after)
