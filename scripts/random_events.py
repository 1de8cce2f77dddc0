"""Drives tiny runs through random events, and checks after each that nothing was lost or leaked.

An event is `jaxprec train`, left alone or met by a kill, a signal, an I/O error or a full disk; a
change of keys; a move of the folder; or an export. Each command is a process of its own, which
writes down the batches that it really used. The checks compare the run folder with those.
"""

import argparse
import collections
import contextlib
import errno
import itertools
import json
import multiprocessing
import os
import random
import re
import resource
import shutil
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any

RECORDS, BASES, K = 20, 44, 32
RECIPE = """
model: {name: llama, hidden_size: 8, intermediate_size: 8, num_layers: 1, num_heads: 1}
data: {path: genome.fa, alphabet: dna, seq_len: 48, pack: false}
optimizer: {learning_rate: 0.05, decay_steps: 40}
precision: {preset: fp32}
log: {every: 1}
"""
CHOICES: dict[str, list] = {
    "train.batch_size": [3, 2],
    "checkpoint.keep": [2, 1, 3],
    "checkpoint.every": [2, 1, 0],
    "eval.every": [2, 3],
    "data.eval_path": ["other.fa", "related.fa", "easy.fa", "part.fa", None],
    "optimizer.eps": [1e-8, 1e-50],
}
LEAKY, POISONED = ("part.fa", None), 1e-50
EVENTS = {"train": 3, "kill": 3, "signal": 2, "I/O error": 3, "full disk": 1}
EVENTS |= {"changed keys": 5, "moved folder": 1, "export": 2}
EVENTS_A_RUN = 40


def write_inputs(rng: random.Random) -> None:
    def bases(letters: str = "ACGT") -> str:
        return "".join(rng.choices(letters, k=BASES))

    genome = [bases("AAACGT") for _ in range(RECORDS)]
    other_strand = genome[3][:38][::-1].translate(str.maketrans("ACGT", "tgca"))
    files = {
        "genome.fa": genome,
        "other.fa": [bases() for _ in range(5)],
        "easy.fa": [bases("AAAACGT") for _ in range(5)],
        "related.fa": [bases(), other_strand],
        "part.fa": genome[:10],
    }
    for name, records in files.items():
        Path(name).write_text("".join(f">{n}\n{text}\n" for n, text in enumerate(records)))
    Path("recipe.yaml").write_text(RECIPE)


def train(arguments: list[str], run: Path, event: str, moment: int) -> None:
    """The command. The event strikes at its `moment`-th batch or operation on the run folder."""
    from jaxprec.cli import main
    from jaxprec.train.trainer import Trainer

    os.dup2(os.open("log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), sys.stderr.fileno())
    journal, moments = os.open("journal", os.O_WRONLY | os.O_APPEND), itertools.count()
    take_step = Trainer._take_step

    def noting(self: Trainer, step: int, batch: dict, *rest: Any) -> None:
        rows = [batch[name].tolist() for name in ("input_ids", "labels")]
        os.write(journal, json.dumps([step, *rows]).encode() + b"\n")
        take_step(self, step, batch, *rest)

    def watch(operation: str, details: tuple) -> None:
        on_the_run = operation in _OPERATIONS and str(run) in str(details[0])
        if not (on_the_run and next(moments) == moment):
            return
        if event == "I/O error":
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        if event == "full disk":
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        elif event != "train":
            stop = (signal.SIGTERM, signal.SIGINT)[moment % 2]
            os.kill(os.getpid(), signal.SIGKILL if event == "kill" else stop)

    Trainer._take_step = noting  # type: ignore[method-assign]
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.addaudithook(watch)
    main(["train", "recipe.yaml", *arguments])


_OPERATIONS = ("open", "os.listdir", "os.scandir", "os.mkdir", "os.rename", "shutil.rmtree")


def require(condition: object, rule: str) -> None:
    if not condition:
        raise AssertionError(rule)


def kmers(letters: list[int]) -> set[str]:
    """On both strands. What is not a base ends one."""
    text = "".join(chr(max(x, 0)) for x in letters).upper()
    both = f"{text} {text[::-1].translate(str.maketrans('ACGT', 'TGCA'))}"
    return set(re.findall(f"(?=([ACGT]{{{K}}}))", both))


class Run:
    """A run folder, and what is known to be true of it from outside."""

    def __init__(self, rng: random.Random, name: str):
        self.rng, self.folder = rng, Path(name).resolve()
        self.keys = {key: values[0] for key, values in CHOICES.items()}
        self.keys["data.eval_path"] = rng.choice(["other.fa", "related.fa"])
        # For each checkpoint: the keys, inputs and labels of every step that made it.
        self.made_by: dict[int, list[tuple[dict, list, list]]] = {}
        self.losses: dict[int, float] = {}

    def happen(self, event: str) -> str:
        if event == "changed keys":
            key = self.rng.choice(list(CHOICES))
            values = [x for x in CHOICES[key] if self.made_by or x not in LEAKY]
            self.keys[key] = self.rng.choice(values)
            return "done"
        if event == "moved folder":
            with contextlib.suppress(FileNotFoundError):
                self.folder = self.folder.rename(f"{self.folder}x")
            return "done"
        return self.export() if event == "export" else self.train(event)

    def files(self) -> dict[Path, bytes]:
        return {path: path.read_bytes() for path in self.folder.rglob("*") if path.is_file()}

    def read(self, step: int) -> dict:
        import orbax.checkpoint as ocp

        return ocp.StandardCheckpointer().restore(self.folder / "checkpoints" / str(step))

    def train(self, event: str) -> str:
        start, before, keys = max(self.made_by, default=0), self.files(), dict(self.keys)
        steps = max(start + self.rng.choice([-1, 0, 2, 3, 4, 5, 6, 7]), 1)
        given = keys | {"train.steps": steps, "run_dir": str(self.folder)}
        arguments = [f"{key}={json.dumps(value)}" for key, value in given.items()]
        Path("journal").write_bytes(b"")
        moment = self.rng.randrange(len(before) + 25 * max(steps - start, 1))
        process = multiprocessing.Process(
            target=train, args=(arguments, self.folder, event, moment)
        )
        process.start()
        process.join()
        status, log = process.exitcode, Path("log").read_text()
        taken = [json.loads(line) for line in Path("journal").read_bytes().splitlines()]
        require(status in (0, 1, 130, 143, -2, -9, -15), f"it ended with status {status}")
        require("Traceback" not in log or event == "signal", "an error is a sentence")
        if event == "train" and status:
            causes = ["cannot resume", *["not finite"] * (keys["optimizer.eps"] == POISONED)]
            require(any(cause in log for cause in causes), "a run goes on after any event")
        if taken:
            require(taken[0][0] == start + 1, "it resumes from the newest checkpoint")
            require(status or keys["optimizer.eps"] != POISONED, "2: a run of NaN steps fails")
        else:
            self.check_unchanged(before)

        lineage = self.made_by.get(start, []) + [(keys, *rows) for _, *rows in taken]
        self.check_checkpoints(lineage, keys)
        if status in (0, 130, 143) and taken and keys["optimizer.eps"] != POISONED:
            require(taken[-1][0] in self.made_by, "1: the step in hand is saved")
        if self.made_by:
            self.check_record(self.made_by[max(self.made_by)])
        if "cannot resume" in log or keys["optimizer.eps"] == POISONED:
            # As the message advises.
            last = self.made_by[start][-1][0] if start in self.made_by else keys
            self.keys |= {"data.eval_path": last["data.eval_path"], "optimizer.eps": 1e-8}
        outcomes = {0: "finished" if taken else "took no step", 1: "stopped with a message"}
        return "refused" if "cannot resume" in log else outcomes.get(status or 0, "was stopped")

    def check_unchanged(self, before: dict[Path, bytes]) -> None:
        now = self.files()
        changed = {path for path in before | now if before.get(path) != now.get(path)}
        if not any(path.name == "run.json" for path in before):
            return
        # It may finish what an earlier command was stopped in: an evaluation, and the plot.
        cut_short = any(b'"awaits_evaluation": true' in content for content in before.values())
        allowed = "metrics.jsonl|_CHECKPOINT_METADATA|tfevents|" * cut_short + "loss.png"
        wrong = [path for path in changed if not re.search(allowed, path.name)]
        require(not wrong, f"3: a command that takes no step changes nothing, but {wrong}")

    def check_checkpoints(self, lineage: list, keys: dict) -> None:
        import jax
        import numpy as np

        names = [path.name for path in self.folder.glob("checkpoints/*")]
        require(not any("damaged" in name for name in names), "1: an I/O error is not damage")
        present, stuck = set(), set()
        for name in filter(str.isdecimal, names):
            path = self.folder / "checkpoints" / name / "_CHECKPOINT_METADATA"
            facts = json.loads(path.read_text())["custom_metadata"]
            (stuck if facts["stuck"] else present).add(step := int(name))
            if facts["eval_loss"] is not None:
                self.losses[step] = facts["eval_loss"]
        for step in present - self.made_by.keys():
            finite = all(np.isfinite(x).all() for x in jax.tree.leaves(self.read(step)))
            require(finite, "2: a stored state is finite")
            self.made_by[step] = lineage[:step]
        for step in self.made_by.keys() - present:
            own = self.made_by[step][-1][0]
            if step in stuck:
                require(own["optimizer.eps"] == POISONED, "1: a good checkpoint is not passed over")
                continue
            keep = own["checkpoint.keep"]
            require(keep == keys["checkpoint.keep"], "1: what an earlier setting kept stays")
            require(sum(later > step for later in present) >= keep, "1: the newest stay")
            require(step != self.best(own["data.eval_path"]), "1: the best stays")
        self.made_by = {step: self.made_by[step] for step in present}
        self.losses = {step: self.losses[step] for step in present & self.losses.keys()}

    def best(self, eval_path: str) -> int | None:
        steps = self.losses.keys() & self.made_by.keys()
        alike = [s for s in sorted(steps) if self.made_by[s][-1][0]["data.eval_path"] == eval_path]
        return min(alike, key=self.losses.__getitem__, default=None)

    def check_record(self, lineage: list) -> None:
        manifest = json.loads((self.folder / "run.json").read_text())
        phases = [*manifest["earlier"], manifest]
        for step, (keys, _, _) in enumerate(lineage):
            recorded = [phase for phase in phases if phase["step"] <= step][-1]["settings"]
            require(keys.items() <= recorded.items(), f"3: the record has step {step + 1}'s keys")
        rows = [tuple(row) for _, inputs, _ in lineage for row in inputs]
        for first in range(0, len(rows), RECORDS):
            epoch = rows[first : first + RECORDS]
            require(len(set(epoch)) == len(epoch), "4: no row comes twice in an epoch")
        require(len(set(rows)) == min(len(rows), RECORDS), "4: every row comes")
        eval_path = lineage[-1][0]["data.eval_path"]
        require(eval_path not in LEAKY, "5: no resume holds out what was trained on")
        trained = set().union(*(kmers(row) for _, _, labels in lineage for row in labels))
        require(not trained & kmers(list(Path(eval_path).read_bytes())), "5: nothing is shared")

    def export(self) -> str:
        import numpy as np
        import safetensors.numpy
        from click.testing import CliRunner

        from jaxprec.cli import main

        which, before = self.rng.choice(["last", "best"]), self.files()
        step = max(self.made_by, default=None)
        if which == "best":
            last = max(self.losses, default=None)
            step = last and self.best(self.made_by[last][-1][0]["data.eval_path"])
        shutil.rmtree("out", ignore_errors=True)
        arguments = ["export", str(self.folder), "out", f"--step={which}", "--dtype=float32"]
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        require(self.files() == before, "3: an export changes nothing")
        require((result.exit_code == 0) == bool(step), f"it exports what there is: {result.output}")
        if not step:
            return "refused"
        head = safetensors.numpy.load_file("out/model.safetensors")["lm_head.weight"]
        saved = self.read(step)["params"]["head"]["kernel"]
        require(np.array_equal(head.T, saved), f"3: the {which} is step {step}")
        size = self.made_by[step][-1][0]["train.batch_size"]
        card = Path("out/README.md").read_text()
        require(re.search(rf"\b{size} rows|batch_size\W+{size}\b", card), "3: its card is its own")
        return "done"


def drive(events: int, seed: int) -> None:
    rng, outcomes = random.Random(seed), collections.Counter[tuple[str, str]]()
    write_inputs(rng)
    for number in range(events):
        if number % EVENTS_A_RUN == 0:
            run = Run(rng, f"run-{number}")
        (event,) = rng.choices(list(EVENTS), list(EVENTS.values()))
        try:
            outcomes[event, outcome := run.happen(event)] += 1
        except AssertionError as error:
            sys.exit(f"Event {number}, {event}, broke a rule. {error}\n{Path('log').read_text()}")
        print(f"{number}: {event}: {outcome}", flush=True)
    print(f"Every rule held after each of {events} events:")
    for (event, outcome), count in sorted(outcomes.items()):
        print(f"{count:5} {event}: {outcome}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
        os.environ.update(JAX_PLATFORMS="cpu", JAX_DISABLE_MOST_OPTIMIZATIONS="1")
        os.environ.update(
            XDG_CACHE_HOME=f"{folder}/cache", PYTHONWARNINGS="ignore:resource_tracker"
        )
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        # Each command is forked from a process that has done the imports.
        multiprocessing.set_start_method("forkserver")
        multiprocessing.set_forkserver_preload(
            ["jaxprec.cli", "jaxprec.models.hf.load", "jaxprec.recipe.launch", "matplotlib.figure"]
        )
        drive(options.events, options.seed)


if __name__ == "__main__":
    main()
