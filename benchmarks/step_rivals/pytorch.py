"""transformers' model with our weights: fused attention, fused AdamW and no key-value cache."""

import tempfile
import timeit

import torch
import transformers

from jaxprec import models
from step_rivals import works

_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def matmul_seconds(autocast: bool) -> float:
    x = torch.ones(512, 512, device=_DEVICE)
    with torch.autocast(_DEVICE, torch.bfloat16, enabled=autocast):
        return min(timeit.repeat(lambda: (x @ x)[0, 0].item(), number=1, repeat=10))


class Step:
    def __init__(self, work: works.Work, autocast: bool, compiled: bool):
        self._autocast = autocast
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        auto = transformers.AutoModelForCausalLM
        if work.is_masked:
            auto = transformers.AutoModelForMaskedLM
        with tempfile.TemporaryDirectory() as folder:
            models.save_pretrained(work.experiment("fp32").build_model(), folder)
            model = auto.from_pretrained(folder, attn_implementation="sdpa")
        model.config.use_cache = False
        self._parameters = list(model.to(_DEVICE).train().parameters())
        self._model = torch.compile(model) if compiled else model
        self._optimizer = torch.optim.AdamW(
            self._parameters,
            works.LEARNING_RATE,
            works.BETAS,
            weight_decay=works.WEIGHT_DECAY,
            fused=True,
        )
        batch = {name: torch.tensor(x).long().to(_DEVICE) for name, x in work.batch().items()}
        # transformers shifts a causal model's labels itself.
        self._ids = batch["input_ids"]
        self._labels = batch["labels"] if work.is_masked else self._ids

    def __call__(self) -> float:
        with torch.autocast(_DEVICE, torch.bfloat16, enabled=self._autocast):
            loss = self._model(input_ids=self._ids, labels=self._labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self._parameters, works.CLIP_NORM)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.item()

    def device_peak(self) -> int:
        return torch.cuda.max_memory_allocated() if _DEVICE == "cuda" else 0
