"""How much later a run takes its first step, and with how much more memory, on a large corpus.

    python benchmarks/large_corpus.py [--documents 100000000] [--folder FOLDER] [KEY=VALUE ...]

It writes two corpora in Megatron's format, of 1,000 documents and of `--documents`, at a kilobyte
each on average. Past its first 100 MB the large one is a hole, so that only its index and its cache
take room on the disk: 7 GB for 100 million documents. Both are prepared, and then trained on for a
step, in turns, after a run that fills the compilation cache for both. Linux only.
"""

import argparse
import os
import re
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

VOCABULARY, WRITTEN, BLOCK = 512, 100_000, 1 << 22
KEYS = [
    *(f"data.vocab_size={VOCABULARY}", "data.eos_id=1", f"model.vocab_size={VOCABULARY}"),
    *("model.num_layers=1", "precision.preset=fp32", "log.every=1"),
    # An evaluation at step 0 would time the model, on ten million tokens.
    "eval.every=0",
]


def write_corpus(prefix: Path, documents: int) -> None:
    random = np.random.default_rng(0)
    lengths = random.integers(100, 901, documents, dtype=np.int32)
    with open(f"{prefix}.idx", "wb") as index:
        index.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, documents, documents + 1))
        lengths.tofile(index)
        size = 0
        for at in range(0, documents, BLOCK):
            ends = size + np.cumsum(sizes := 2 * lengths[at : at + BLOCK], dtype=np.int64)
            (ends - sizes).tofile(index)
            size = int(ends[-1])
        for at in range(0, documents + 1, BLOCK):
            np.arange(at, min(at + BLOCK, documents + 1)).tofile(index)
    ids = random.integers(2, VOCABULARY, lengths[:WRITTEN].sum(), dtype=np.uint16)
    ids[lengths[:WRITTEN].cumsum() - 1] = 1
    ids.tofile(f"{prefix}.bin")
    os.truncate(f"{prefix}.bin", size)


def jaxprec(command: str, prefix: Path, keys: list[str]) -> list[str]:
    where = [f"data.path={prefix}", f"data.cache_dir={prefix}-cache"]
    return [sys.executable, "-m", "jaxprec.cli", command, "text-tiny", *KEYS, *where, *keys]


def first_step(command: list[str], log: Path) -> tuple[float, float, float]:
    """Seconds and CPU seconds until it is logged, and the most private megabytes until then."""
    start, most = time.perf_counter(), 0
    with log.open("w") as file, subprocess.Popen(command, stderr=file) as run:
        while "step 1/" not in log.read_text():
            if run.poll() is not None:
                sys.exit(log.read_text())
            status = Path(f"/proc/{run.pid}/status").read_text()
            most = max([most, *map(int, re.findall(r"RssAnon:\s*(\d+)", status))])
            time.sleep(0.05)
        seconds, ticks = time.perf_counter() - start, Path(f"/proc/{run.pid}/stat").read_text()
        run.kill()
    cpu = sum(map(int, ticks.rpartition(")")[2].split()[11:13])) / os.sysconf("SC_CLK_TCK")
    return seconds, cpu, most * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--documents", type=int, default=100_000_000)
    parser.add_argument("--folder", help="where the temporary files go")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("keys", nargs="*", metavar="KEY=VALUE")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        corpora = {Path(folder, "tiny"): 1000, Path(folder, "large"): options.documents}
        for prefix, documents in corpora.items():
            write_corpus(prefix, documents)
            before = os.times()
            subprocess.run(jaxprec("prepare", prefix, options.keys), check=True)
            _, _, user, system, seconds = np.subtract(os.times(), before)
            size = os.path.getsize(f"{prefix}.bin") / 1e9
            cache = sum(file.stat().st_size for file in Path(f"{prefix}-cache").glob("*/*")) / 1e9
            print(
                f"{prefix.name}: {size:.3f} GB prepared in {seconds:.0f} s ({user + system:.0f} of "
                f"CPU), into a cache of {cache:.3f} GB",
                flush=True,
            )
        for turn, prefix in enumerate([Path(folder, "tiny"), *[*corpora] * options.rounds]):
            command = jaxprec("train", prefix, [*options.keys, f"run_dir={prefix}-run{turn}"])
            seconds, cpu, megabytes = first_step(command, Path(folder, "log"))
            print(
                f"{prefix.name if turn else 'compiling'}: the first step after {seconds:.1f} s "
                f"({cpu:.1f} of CPU), with {megabytes:.0f} MB of private memory",
                flush=True,
            )


if __name__ == "__main__":
    main()
