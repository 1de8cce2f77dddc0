"""Weights & Biases, as a tracker. It needs the `wandb` extra."""

import contextlib
import copy
import json
import math
import os
import re
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

from jaxprec.errors import InputError, check_choice, require_extra
from jaxprec.runs.run_folder import METRICS, reading, replace_file
from jaxprec.stderr import say
from jaxprec.train.metrics.trackers import Tracker, Values

ID_FILE = "wandb.json"

_SETTINGS: dict[str, Any] = {
    # Only the records and the config leave. The command line, the console and the code may hold a
    # secret, and W&B's survey of the machine can ask a cloud's metadata service.
    "console": "off",
    "disable_code": True,
    "disable_git": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
    "symlink": False,
    "quiet": True,
    # By default it would hold the job's GPUs for as long as the server is out of reach.
    "finish_timeout": 120.0,
}


class WandB(Tracker):
    """One run folder is one W&B run, which every command on that folder goes on with.

    Args:
      name: None takes the run folder's.
      mode: None leaves that to `WANDB_MODE` and `wandb offline`.
      config: What W&B shows as the run's config.
      settings: Fields of `wandb.Settings`, over ours.
    """

    def __init__(
        self,
        project: str,
        *,
        entity: str | None = None,
        name: str | None = None,
        group: str | None = None,
        tags: Sequence[str] = (),
        mode: Literal["online", "offline"] | None = None,
        config: Mapping[str, Any] | None = None,
        settings: Mapping[str, Any] | None = None,
    ):
        require_extra("wandb", "wandb")
        if mode is not None:
            check_choice("W&B mode", mode, ("online", "offline"))
        if not re.fullmatch(r"[^/\\#?%:]{1,128}", project):
            raise InputError(
                f"A W&B project's name has 1 to 128 characters, and none of / \\ # ? % or :, so it "
                f"cannot be {project!r:.140}. A team's name goes in `entity`."
            )
        self._options: dict[str, Any] = {"project": project, "entity": entity, "group": group}
        self._options |= {"tags": list(tags) or None, "mode": mode}
        self._name, self._config = name, dict(config or {})
        self._settings = _SETTINGS | dict(settings or {})
        self._run: Any = None

    def with_config(self, recipe: Mapping[str, Any]) -> Self:
        """For a resolved recipe. Its environment variables may hold a token, and are left out."""
        runtime = {k: x for k, x in recipe.get("runtime", {}).items() if k != "environment"}
        tracker = copy.copy(self)
        tracker._config = {**recipe, "runtime": runtime}
        return tracker

    def open(self, folder: Path, start: int) -> None:
        # There is no setting for it. It is read when W&B starts its process.
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        run_id = _run_id(folder)
        try:
            self._run = wandb.init(
                id=run_id,
                resume="allow",
                reinit="create_new",
                name=self._name or folder.name,
                dir=None if "WANDB_DIR" in os.environ else str(folder),
                config=self._config,
                allow_val_change=True,
                settings=wandb.Settings(**self._settings),
                **self._options,
            )
        except Exception as error:  # Its errors have no one base.
            raise InputError(
                f"Weights & Biases cannot start: {str(error).rstrip('.')}. Run `wandb login`; or "
                "set log.wandb.mode=offline, and `wandb sync` later. If its run was deleted there, "
                f"remove {folder / ID_FILE}."
            ) from None
        # W&B's own step cannot go back, and it would drop what a resumed run logs again.
        self._run.define_metric("step", hidden=True)
        self._run.define_metric("*", step_metric="step")

    def write(self, values: Values) -> None:
        if self._run is None:
            return
        try:
            self._run.log({name: math.nan if x is None else x for name, x in values.items()})
        except Exception as error:  # Such as its process being killed: no reason to stop a run.
            say(
                f"warning: Weights & Biases has failed ({error}). {METRICS} still gets every record"
            )
            self.close(failed=True)

    def close(self, failed: bool) -> None:
        run, self._run = self._run, None
        if run is not None:
            try:
                run.finish(exit_code=int(failed))
            except Exception as error:
                say(f"warning: Weights & Biases did not finish ({error}). Try `wandb sync`")


def _run_id(folder: Path) -> str:
    with reading(path := folder / ID_FILE), contextlib.suppress(FileNotFoundError):
        with path.open("rb") as file:
            content = file.read(1 << 12)
        # W&B makes a folder's name of it.
        with contextlib.suppress(ValueError, KeyError, TypeError):
            if re.fullmatch(r"[\w-]{1,64}", run_id := json.loads(content)["id"]):
                return run_id
        raise InputError(f"{path} holds no W&B run's id. Restore it, or remove it for a new one.")
    replace_file(path, f"{json.dumps({'id': (run_id := secrets.token_hex(8))})}\n".encode())
    return run_id
