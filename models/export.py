"""A step of a run as a Hugging Face folder with a model card."""

import dataclasses
import json
import math
from pathlib import Path
from typing import Any

import optax

import jaxprec as jp
from jaxprec.data.files import PathLike
from jaxprec.data.sequences import default_tokenizer
from jaxprec.errors import InputError
from jaxprec.models.hf import ARCHITECTURES
from jaxprec.models.hf.save import check_empty, save_pretrained
from jaxprec.models.hf.source import DNA_LABELS
from jaxprec.train import run_folder
from jaxprec.train.provenance import Provenance
from jaxprec.train.saved import SavedStep
from jaxprec.train.state import split_model

_SETTINGS = {
    "data.path": str,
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
            if not isinstance(self.settings.get(key), kind):
                raise InputError(f"{self.folder / run_folder.MANIFEST} lacks {key}. Restore it.")

    def load(self, policy: jp.Policy | None = None) -> Any:
        model = super().load(policy)
        model.provenance = self._provenance(model.config)
        return model

    def export(self, target: PathLike, dtype: str) -> None:
        check_empty(target)
        model = self.load()
        files = (*model.provenance.files, ("README.md", self._card(model, dtype).encode()))
        model.provenance = dataclasses.replace(model.provenance, files=files)
        save_pretrained(model, target, dtype=dtype)

    def _provenance(self, config: Any) -> Provenance:
        settings = self.settings
        if settings.get("init_from"):
            provenance = Provenance.read(self.folder / run_folder.ORIGIN)
            options = json.loads(provenance.options)
        else:
            tokenizer = default_tokenizer(settings["data.alphabet"])
            provenance = Provenance(files=tuple(tokenizer.files.items()))
            options = tokenizer.config_options
            if "max_position_embeddings" not in self._architecture.write_config(config):
                options["max_position_embeddings"] = settings["data.seq_len"]
        options.pop(DNA_LABELS, None)
        if settings["data.alphabet"] == "dna":
            options[DNA_LABELS] = {
                "mask_ambiguous": settings["data.mask_ambiguous"],
                "uppercase": settings["data.uppercase_labels"],
            }
        return dataclasses.replace(provenance, options=json.dumps(options))

    def _card(self, model: Any, dtype: str) -> str:
        """It may be published, so it holds the names of files but not their paths."""
        settings, architecture = self.settings, self._architecture
        masked = getattr(model, "is_bidirectional", False)
        start = settings.get("init_from")
        facts = {
            "Architecture": f"`{architecture.class_name}`",
            "Parameters": f"{optax.tree.size(split_model(model)[0]):,}, stored in {dtype}",
            "Started from": Path(start).name if start else "random weights",
            "Data": f"{Path(settings['data.path']).name} ({settings['data.alphabet']})",
            "Steps": f"{self.step:,}, each of {settings['train.batch_size']:,} rows of "
            f"{settings['data.seq_len']:,} tokens",
            "Training precision": settings["precision.preset"],
            "Held-out loss": f"{self.eval_loss:.4f} nats a token, in the training precision"
            if math.isfinite(self.eval_loss)
            else "not measured at this step",
        }
        return _CARD.format(
            task="fill-mask" if masked else "text-generation",
            name=self.folder.name,
            version=jp.__version__,
            facts="\n".join(f"| {name} | {value} |" for name, value in facts.items()),
            auto="AutoModelForMaskedLM" if masked else "AutoModelForCausalLM",
        )


_CARD = """\
---
library_name: transformers
pipeline_tag: {task}
tags:
- jaxprec
---

# {name}

Trained with jaxprec, and exported by version {version}.

| | |
|---|---|
{facts}

```python
from transformers import {auto}, AutoTokenizer

model = {auto}.from_pretrained(folder)
tokenizer = AutoTokenizer.from_pretrained(folder)
```

In JAX: `jaxprec.models.from_pretrained(folder)`.

This card states no licence. The terms of the data, and of any weights that it started from, apply.
"""
