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
from jax.sharding import Mesh

from jaxprec.data.files import PathLike
from jaxprec.data.tokenizer import Tokenizer
from jaxprec.errors import InputError
from jaxprec.models.hf.architecture import Stored
from jaxprec.models.hf.source import describe, find_folder
from jaxprec.models.hf.tensors import list_tensors
from jaxprec.policy import Policy
from jaxprec.train.layout import Layout
from jaxprec.train.provenance import Provenance
from jaxprec.train.settings_files import read_json_object
from jaxprec.train.state import Tree, split_model, tree_path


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
    layout = None if mesh is None else Layout(model, mesh)
    nnx.update(model, *source.read(model, layout, pad=False))
    model.provenance = source.provenance
    return model


def load_tokenizer(folder_or_hub_name: PathLike) -> Tokenizer:
    """A checkpoint's tokenizer, for `jaxprec.data.SequenceData`."""
    folder = find_folder(folder_or_hub_name, weights=False)
    provenance = Provenance.beside(folder, read_json_object(folder / "config.json"), b"")
    return provenance.tokenizer(folder_or_hub_name)


class Checkpoint:
    """A checkpoint whose config and headers have been read, but not its weights."""

    def __init__(self, source: PathLike):
        self._folder = find_folder(source)
        self.architecture, self.config, options, block = describe(self._folder / "config.json")
        self._entries = list_tensors(self._folder, block)
        self._check_layer_count()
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

    def read(
        self, model: nnx.Module, layout: Layout | None, *, pad: bool = True
    ) -> tuple[Tree, Tree]:
        trees = placed = split_model(model)
        if layout is not None:
            shapes = jax.eval_shape(layout.pad, trees) if pad else trees
            placed = jax.tree.map(
                lambda x, s: x.update(sharding=s), shapes, layout.shardings(shapes)
            )
        own, like = (
            {_name(at): x for at, x in jax.tree.leaves_with_path(t)} for t in (trees, placed)
        )
        wanted = {stored.path: stored for stored in self.architecture.tensors(self.config)}
        self._check_tensors(list(wanted.values()), own)
        self._check_derived()
        arrays = [self._place(wanted[name], like[name]) for name in own]
        return jax.tree.unflatten(jax.tree.structure(trees), arrays)

    def _place(self, stored: Stored, like: jax.ShapeDtypeStruct) -> jax.Array:
        def read(stored: Stored, shape: tuple[int, ...]) -> np.ndarray:
            x = stored.join([self._entries[n].read().astype(like.dtype) for n in stored.names])
            spare = [(0, padded - size) for size, padded in zip(x.shape, shape, strict=True)]
            return x if x.shape == shape else np.pad(x, spare)

        def experts(index: tuple[slice, ...]) -> np.ndarray:
            numbers = range(like.shape[0])[index[0]]
            return np.stack([read(stored.expert(n), like.shape[1:])[index[1:]] for n in numbers])

        if not stored.per_expert:
            return jax.device_put(read(stored, like.shape), like.sharding)
        if like.sharding is None:
            return jax.device_put(experts((slice(None),)))
        # A layer's experts can be tens of gigabytes, so the host holds one device's at a time.
        places = like.sharding.addressable_devices_indices_map(like.shape).items()
        shards = [jax.device_put(experts(index or ()), device) for device, index in places]
        return jax.make_array_from_single_device_arrays(like.shape, like.sharding, shards)

    def _check_layer_count(self) -> None:
        """Before anything is done once a layer, which a wrong count could make endless."""
        layers = sum(getattr(self.config, name, 0) for name in ("num_layers", "mtp_depth"))
        if layers > max(len(self._entries), 1000):
            raise InputError(
                f"The tensors in {self._folder} do not fit its config.json: {len(self._entries)} "
                f"of them cannot make {layers:,} layers."
            )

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

    def _check_tensors(self, wanted: list[Stored], variables: Mapping[str, Any]) -> None:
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


def _name(path: jax.tree_util.KeyPath) -> str:
    """Of a leaf of the parameters and the other variables, as a pair."""
    return "/".join(tree_path(path)[1:])
