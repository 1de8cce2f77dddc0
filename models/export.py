"""A step of a run as a model, and as a Hugging Face folder with a model card."""

import dataclasses
import json
import math
from pathlib import Path
from typing import Any

import optax
from flax import nnx

import jaxprec as jp
from jaxprec.data.files import PathLike
from jaxprec.data.sequences import default_tokenizer
from jaxprec.errors import InputError
from jaxprec.models.hf import ARCHITECTURES
from jaxprec.models.hf.save import check_empty, save_pretrained
from jaxprec.models.hf.source import DNA_LABELS
from jaxprec.train import run_folder
from jaxprec.train.checkpoints import held_out_losses, read_model
from jaxprec.train.components import resolve
from jaxprec.train.provenance import Provenance
from jaxprec.train.schema import Component
from jaxprec.train.state import split_model


class SavedStep:
    """One checkpoint of a run. Names in the folder resolve to built-in classes only.

    Args:
      step: A number, "last" or "best".
    """

    def __init__(self, run_dir: PathLike, step: str):
        self._folder = folder = Path(run_dir).expanduser().resolve()
        manifest = run_folder.read_manifest(folder) if folder.is_dir() else {}
        if not manifest:
            raise InputError(f"{run_dir} is not a run folder: it has no {run_folder.MANIFEST}.")
        self._settings = manifest.get("settings", {})
        section = run_folder.recorded_section(manifest, "model")
        known = {architecture.name: architecture for architecture in ARCHITECTURES}
        if section.get("name") not in known:
            raise InputError(
                f"{run_dir} was not trained from a recipe with one of the models "
                f"{', '.join(known)}. In a script, call jaxprec.models.save_pretrained."
            )
        self._architecture = known[section["name"]]
        self._model = resolve("model", Component(**section), {n: a.model for n, a in known.items()})
        if not run_folder.saved_steps(folder):
            raise InputError(f"{run_dir} has no checkpoint yet. Train it further.")
        losses = held_out_losses(folder / run_folder.CHECKPOINTS)
        self.step = _choose(step, losses, run_dir)
        self.eval_loss = losses[self.step]

    def load(self, policy: jp.Policy | None = None) -> Any:
        """The model, with its arrays in host memory."""
        model = nnx.eval_shape(lambda: self._model.build(policy=policy, rngs=nnx.Rngs(0)))
        where = self._folder / run_folder.CHECKPOINTS / str(self.step)
        nnx.update(model, *read_model(where, *split_model(model)))
        model.provenance = self._provenance(model.config)
        return model

    def export(self, target: PathLike, dtype: str) -> None:
        check_empty(target)
        model = self.load()
        save_pretrained(model, target, dtype=dtype)
        (Path(target).expanduser() / "README.md").write_text(self._card(model, dtype), "utf-8")

    def _provenance(self, config: Any) -> Provenance:
        settings = self._settings
        if settings.get("init_from"):
            provenance = Provenance.read(self._folder / run_folder.ORIGIN)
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
        settings, architecture = self._settings, self._architecture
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
            name=self._folder.name,
            version=jp.__version__,
            facts="\n".join(f"| {name} | {value} |" for name, value in facts.items()),
            auto="AutoModelForMaskedLM" if masked else "AutoModelForCausalLM",
        )


def _choose(step: str, losses: dict[int, float], run_dir: PathLike) -> int:
    if step == "last":
        return max(losses)
    if step == "best":
        if not math.isfinite(min(losses.values())):
            raise InputError(f"No checkpoint of {run_dir} has a held-out loss. Choose a step.")
        return min(losses, key=losses.__getitem__)
    if not step.isdecimal() or int(step) not in losses:
        raise InputError(
            f"{run_dir} has no checkpoint {step!r}. "
            f"Choose from: last, best, {', '.join(map(str, losses))}."
        )
    return int(step)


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
