"""The CPU time and the peak memory of keeping held-out k-mers out of training, at two sizes.

    python benchmarks/overlap.py [--megabytes 100 1000] [--workers 2] [--kinds genome ...]

Each measurement has a process of its own, after the files are tokenized. It covers the split, the
held-out k-mers' table, the search and the tables of rows. Needs twice the larger size on disk.
"""

import argparse
import concurrent.futures as futures
import multiprocessing
import os
import resource
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxprec.data import SequenceOptions
from jaxprec.data.sequences.dataset import default_tokenizer
from jaxprec.data.sequences.prepared import Prepared, load_tokens


def letters(seed: int, alphabet: bytes = b"ACGT") -> np.ndarray:
    """A megabyte."""
    return np.random.default_rng(seed).choice(np.frombuffer(alphabet, np.uint8), 10**6)


def genome(megabytes: int) -> Iterator[bytes]:
    """One record, which shares nothing."""
    yield b">chromosome\n"
    yield from (letters(seed).tobytes() for seed in range(megabytes))


def strains(megabytes: int) -> Iterator[bytes]:
    """Copies of ten genomes with one base in 200 changed, so that most k-mers are shared."""
    for seed in range(megabytes):
        changed = np.random.default_rng(seed).random(10**6) < 0.005
        yield b"\n>strain\n" + np.where(changed, letters(seed + 10), letters(seed % 10)).tobytes()


def reads(megabytes: int) -> Iterator[bytes]:
    for seed in range(megabytes):
        records = letters(seed).reshape(-1, 200)
        records[:, :4] = list(b"\n>r\n")
        yield records.tobytes()


def proteins(megabytes: int) -> Iterator[bytes]:
    for seed in range(megabytes):
        records = letters(seed, b"ACDEFGHIKLMNPQRSTVWY").reshape(-1, 400)
        records[:, :4] = list(b"\n>p\n")
        yield records.tobytes()


KINDS = {make.__name__: make for make in (genome, strains, reads, proteins)}


def tokenize(options: SequenceOptions) -> None:
    load_tokens(options.path, options, default_tokenizer(options.alphabet))


def prepare(options: SequenceOptions, workers: int | None) -> tuple[float, float, float]:
    """CPU seconds with the workers', the largest process's peak in MB, and the fraction found."""
    start = sum(os.times()[:4])
    prepared = Prepared(options, default_tokenizer(options.alphabet), workers)
    prepared.rows(masked=False)
    summary = prepared.summary
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    peak = max(usage.ru_maxrss for usage in usages) * (1 if sys.platform == "darwin" else 1024)
    return sum(os.times()[:4]) - start, peak / 1e6, summary["shared"] / summary["train"]


def alone(function: Callable[..., Any], *arguments: Any) -> Any:
    with futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    arguments = parser.parse_args()
    for kind in arguments.kinds:
        for megabytes in arguments.megabytes:
            with tempfile.TemporaryDirectory() as folder:
                with (path := Path(folder) / "input.fa").open("wb") as file:
                    file.writelines(KINDS[kind](megabytes))
                options = SequenceOptions(
                    path=str(path),
                    seq_len=8192,
                    alphabet="protein" if kind == "proteins" else "dna",
                    cache_dir=f"{folder}/cache",
                )
                alone(tokenize, options)
                seconds, peak, fraction = alone(prepare, options, arguments.workers)
                later = alone(prepare, options, None)[0]
            print(
                f"{kind:<9}{megabytes:5} MB: {1000 * seconds / megabytes:5.1f} CPU s a GB, "
                f"{peak:4.0f} MB at the peak, {fraction:6.2%} shared; a later start {later:.2f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
