"""`from_pretrained`."""

import dataclasses
import fnmatch
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
import pydantic
import safetensors.numpy
from flax import nnx
from jax.sharding import Mesh, Sharding

from jaxprec.convert import path_name
from jaxprec.data.files import PathLike, read_json
from jaxprec.data.tokenizer import Tokenizer
from jaxprec.errors import InputError
from jaxprec.models.hf.architecture import Stored
from jaxprec.models.hf.source import describe, find_folder
from jaxprec.models.hf.tensors import list_tensors
from jaxprec.policy import Policy
from jaxprec.train.layout import Layout
from jaxprec.train.provenance import Provenance


def from_pretrained(
    folder_or_hub_name: PathLike, *, policy: Policy | None = None, mesh: Mesh | None = None
) -> Any:
    """A model from a Hugging Face checkpoint. No code that the checkpoint names is run.

    Args:
      policy: The model's precision; FP32 by default, whatever the checkpoint's dtype.
      mesh: From `jaxprec.train.make_mesh`. Each tensor goes straight to its shards.
    """
    source = Checkpoint(folder_or_hub_name)
    build = source.architecture.model
    model = nnx.eval_shape(lambda: build(source.config, policy=policy, rngs=nnx.Rngs(0)))
    source.fill(model, mesh)
    model.provenance = source.provenance
    return model


def load_tokenizer(folder_or_hub_name: PathLike) -> Tokenizer:
    """A checkpoint's tokenizer, for `jaxprec.data.SequenceData`."""
    folder = find_folder(folder_or_hub_name, weights=False)
    provenance = Provenance.beside(folder, read_json(folder / "config.json"), b"")
    return provenance.tokenizer(folder_or_hub_name)


class Checkpoint:
    """A checkpoint whose config and headers have been read, but not its weights."""

    def __init__(self, source: PathLike):
        self._folder = find_folder(source)
        self.architecture, self.config, options, block = describe(self._folder / "config.json")
        self._entries = list_tensors(self._folder, block)
        self._drop_absent_predictors()
        carried = {
            name: self._entries[name].read().astype(np.float32)
            for name in _matching(self._entries, self.architecture.carried)
        }
        self.provenance = Provenance.beside(self._folder, options, safetensors.numpy.save(carried))

    @property
    def model_section(self) -> dict[str, Any]:
        fields = pydantic.TypeAdapter(type(self.config)).dump_python(self.config, mode="json")
        return {"name": self.architecture.name, **fields}

    def fill(self, model: nnx.Module, mesh: Mesh | None) -> None:
        state = nnx.state(model)
        variables = {path_name(path): variable for path, variable in nnx.to_flat_state(state)}
        shardings = {}
        if mesh is not None:
            tree = Layout(model, mesh).shardings(nnx.to_pure_dict(state))
            shardings = {path_name(p): s for p, s in nnx.traversals.flatten_mapping(tree).items()}
        wanted = list(self.architecture.tensors(self.config))
        self._check_tensors(wanted, variables)
        self._check_derived()
        for stored in wanted:
            variable = variables[stored.path]
            variable.set_value(self._place(stored, variable, shardings.get(stored.path)))
        nnx.update(model, state)

    def _place(self, stored: Stored, like: nnx.Variable, sharding: Sharding | None) -> jax.Array:
        def read(stored: Stored) -> np.ndarray:
            return stored.join([self._entries[n].read().astype(like.dtype) for n in stored.names])

        def experts(index: tuple[slice, ...]) -> np.ndarray:
            numbers = range(like.shape[0])[index[0]]
            return np.stack([read(stored.expert(number))[index[1:]] for number in numbers])

        if not stored.per_expert:
            return jax.device_put(read(stored), sharding)
        if sharding is None:
            return jax.device_put(experts((slice(None),)))
        # A layer's experts can be tens of gigabytes, so the host holds one device's at a time.
        places = sharding.addressable_devices_indices_map(like.shape).items()
        shards = [jax.device_put(experts(index or ()), device) for device, index in places]
        return jax.make_array_from_single_device_arrays(like.shape, sharding, shards)

    def _drop_absent_predictors(self) -> None:
        """transformers saves none, and leaves their number in the config."""
        stored = self.architecture.tensors(self.config)
        names = [n.format(0) for part in stored if part.path.startswith("mtp/") for n in part.names]
        if names and self._entries.keys().isdisjoint(names):
            warnings.warn(
                f"{self._folder} holds no multi-token prediction tensors, though "
                f"num_nextn_predict_layers is {self.config.mtp_depth}. It loads without them.",
                stacklevel=4,
            )
            self.config = dataclasses.replace(self.config, mtp_depth=0)

    def _check_tensors(self, wanted: list[Stored], variables: Mapping[str, nnx.Variable]) -> None:
        architecture, entries = self.architecture, self._entries
        shapes = {
            name: shape
            for stored in wanted
            for name, shape in stored.shapes(variables[stored.path].shape).items()
        }
        copies = architecture.tied(self.config) | architecture.repeated(self.config)
        known = {*shapes, *copies, *_matching(entries, architecture.carried + architecture.unused)}
        problems = [f"{name} is missing" for name in shapes if name not in entries]
        problems += [
            f"{name} has shape {entries[name].shape}, not {shape}"
            for name, shape in shapes.items()
            if name in entries and entries[name].shape != shape
        ]
        problems += [f"{name} has no place in the model" for name in entries if name not in known]
        problems = problems or [
            f"{name} differs from {original}, to which the config ties it"
            for name, original in copies.items()
            if name in entries
            and not np.array_equal(entries[name].read(), entries[original].read())
        ]
        if problems:
            more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
            raise InputError(
                f"The tensors in {self._folder} do not fit its config.json: "
                f"{'; '.join(problems[:3])}{more}."
            )

    def _check_derived(self) -> None:
        derived = self.architecture.derived(self.config)
        for name, entry in self._entries.items():
            # transformers 5 stores the layers' one copy under the index `*`.
            if (expected := derived.get(name.replace("*", "0"))) is None:
                continue
            # Published ones were rounded to FP16 or BF16. We use the unrounded values.
            stored = entry.read().astype(np.float32)
            if stored.shape != expected.shape or not np.allclose(stored, expected, 2**-7, 1e-7):
                raise InputError(
                    f"{entry.file}: {name} is not what config.json implies, and transformers would "
                    "use it instead. Correct rope_theta in config.json."
                )


def _matching(names: Iterable[str], patterns: Iterable[str]) -> list[str]:
    return [name for pattern in patterns for name in fnmatch.filter(names, pattern)]
