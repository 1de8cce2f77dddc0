"""A step of a run as a Hugging Face folder with a model card."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import jaxprec as jp
from jaxprec.data import SequenceOptions
from jaxprec.data.sequences.dataset import default_tokenizer
from jaxprec.errors import InputError
from jaxprec.files import PathLike
from jaxprec.inference.model_card import model_card
from jaxprec.inference.saved import SavedStep
from jaxprec.models.hf import ARCHITECTURES
from jaxprec.models.hf.provenance import Provenance
from jaxprec.models.hf.save import check_empty, save_pretrained
from jaxprec.models.hf.training_keys import record_training, trained_length
from jaxprec.runs import run_folder
from jaxprec.runs.origin import read_origin
from jaxprec.sharding.trees import split_model, tree_path

_SETTINGS: dict[str, Any] = {
    "data.path": str | list,
    "data.alphabet": str,
    "data.seq_len": int,
    "data.mask_ambiguous": bool,
    "data.uppercase_labels": bool,
    "train.batch_size": int,
    "precision.preset": str,
}


class SavedLanguageModel(SavedStep):
    def __init__(self, run_dir: PathLike, step: str):
        known = {architecture.name: architecture for architecture in ARCHITECTURES}
        super().__init__(run_dir, step, {name: known[name].model for name in known})
        self._architecture = known[self.settings["model.name"]]
        for key, kind in _SETTINGS.items():
            if not all(isinstance(settings.get(key), kind) for _, settings in self.history):
                raise InputError(f"{self.folder / run_folder.MANIFEST} lacks {key}. Restore it.")

    def load(self, policy: jp.Policy | None = None) -> Any:
        model = super().load(policy)
        for path, x in jax.tree.leaves_with_path(split_model(model)):
            if not np.isfinite(x).all():
                raise InputError(
                    f"At step {self.step} of {self.folder}, {'/'.join(tree_path(path)[1:])} holds "
                    "NaN or infinity. Choose an earlier one with --step, or train again."
                )
        model.provenance = self._provenance(model.config)
        return model

    def export(self, target: PathLike, dtype: str) -> None:
        check_empty(target)
        model = self.load()
        files = (*model.provenance.files, ("README.md", self._card(model, dtype).encode()))
        model.provenance = dataclasses.replace(model.provenance, files=files)
        save_pretrained(model, target, dtype=dtype)

    def _provenance(self, config: Any) -> Provenance:
        """The options say what the weights were trained on: here, and before under `init_from`."""
        settings = self.settings
        if settings.get("init_from"):
            provenance = read_origin(self.folder)
            options = json.loads(provenance.options)
        else:
            tokenizer = default_tokenizer(settings["data.alphabet"])
            provenance = Provenance(files=tuple(tokenizer.files.items()))
            options = tokenizer.config_options
        scaled_length = self._architecture.write_config(config).get("max_position_embeddings", 0)
        for _, phase in self.history:
            data = {key[5:]: phase[key] for key in _SETTINGS if key.startswith("data.")}
            options = record_training(
                options, SequenceOptions(**data), self.letter_case, scaled_length
            )
        return dataclasses.replace(provenance, options=json.dumps(options))

    def _card(self, model: Any, dtype: str) -> str:
        start = self.settings.get("init_from")
        start = model.provenance.hub_name or (Path(start).name or start if start else None)
        longest = trained_length(json.loads(model.provenance.options))
        facts = {
            "Architecture": self._architecture.class_name,
            "Parameters": f"{optax.tree.size(split_model(model)[0]):,}, stored in {dtype}",
            "Context length": f"{longest:,} tokens",
            "Started from": start or "random weights",
        }
        name, masked = self.folder.name, getattr(model, "is_bidirectional", False)
        return model_card(name, facts, self.history, self.step, self.eval_loss, masked=masked)
