"""The step that `jaxprec train` runs."""

import jax

from jaxprec import train
from step_rivals.works import Work


class Step:
    def __init__(self, work: Work, preset: str):
        experiment, device = work.experiment(preset), jax.devices()[0]
        model, mesh = experiment.build_model(), train.make_mesh(devices=[device])
        steps = experiment.steps(mesh)
        self._state, self._batch = steps.start(model), steps.place(work.batch())
        with experiment.kernels(device):
            self.program = steps.trace(self._state, self._batch).lower().compile()

    def __call__(self) -> float:
        self._state, metrics = jax.block_until_ready(self.program(self._state, self._batch))
        return float(metrics["loss"])

    def device_peak(self) -> int:
        return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0)
