"""What loading and saving need to know of an architecture."""

import abc
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np

from jaxprec.models.hf.options import Options


class Stored(NamedTuple):
    """A parameter of ours, and the tensors on disk that it is made of.

    Attributes:
      names: Joined in this order along the parameter's last axis.
      shares: The proportions in which they fill that axis, if there are several.
    """

    path: str
    names: tuple[str, ...]
    shares: tuple[int, ...] = (1,)

    def shapes(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        """The shape on disk of each tensor, given the parameter's."""
        parts = self.split(np.broadcast_to(np.int8(0), shape))
        return {name: part.shape for name, part in parts.items()}

    def split(self, value: np.ndarray) -> dict[str, np.ndarray]:
        ends = np.cumsum(self.shares[:-1], dtype=int) * value.shape[-1] // sum(self.shares)
        return dict(zip(self.names, map(self._flip, np.split(value, ends, axis=-1)), strict=True))

    def join(self, tensors: list[np.ndarray]) -> np.ndarray:
        return np.concatenate([self._flip(tensor) for tensor in tensors], axis=-1)

    def _flip(self, x: np.ndarray) -> np.ndarray:
        # PyTorch's kernels are [out, in].
        return x.T if self.path.endswith("kernel") else x


def dense(path: str, modules: Mapping[str, int], *, bias: bool) -> Iterator[Stored]:
    """A `Linear` that stands for the PyTorch `modules`, each given with its share of the output."""
    for ours, theirs in [("kernel", "weight"), ("bias", "bias")][: 1 + bias]:
        names = tuple(f"{module}.{theirs}" for module in modules)
        yield Stored(f"{path}/{ours}", names, tuple(modules.values()))


def norm(path: str, module: str, *, bias: bool) -> Iterator[Stored]:
    yield Stored(f"{path}/scale", (f"{module}.weight",))
    if bias:
        yield Stored(f"{path}/bias", (f"{module}.bias",))


class Architecture(abc.ABC):
    model_type: ClassVar[str]
    class_name: ClassVar[str]
    """transformers' class for the checkpoint."""
    model: ClassVar[type]
    tied_head: ClassVar[str]
    """The tensor that is absent, or a copy of the embedding, when the head is tied."""
    carried: ClassVar[tuple[str, ...]] = ()
    """Tensors that the logits do not depend on, and that an export should give back."""
    unused: ClassVar[tuple[str, ...]] = ()
    """Tensors that transformers has no use for either."""

    @abc.abstractmethod
    def read_config(self, options: Options) -> Any:
        """Our config. Takes from `options` every key that it honours."""

    @abc.abstractmethod
    def write_config(self, config: Any) -> dict[str, Any]: ...

    @abc.abstractmethod
    def tensors(self, config: Any) -> Iterator[Stored]:
        """Every parameter, starting with the embedding."""

    def derived(self, config: Any) -> dict[str, np.ndarray]:
        """Tensors that we compute from the config, and that transformers expects on disk."""
        return {}


@dataclasses.dataclass(frozen=True)
class Provenance:
    """What came with a checkpoint and goes back out with it. Hashable, as NNX attributes must be.

    Attributes:
      options: The JSON of the config's keys that do not affect the model, such as token ids.
      files: The tokenizer's files, by name.
      tensors: A safetensors file of the architecture's `carried` tensors.
    """

    options: str = "{}"
    files: tuple[tuple[str, bytes], ...] = dataclasses.field(default=(), repr=False)
    tensors: bytes = dataclasses.field(default=b"", repr=False)
