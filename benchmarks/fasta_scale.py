"""The time and the peak memory of all that `jaxprec prepare` does, from 100 MB to 1 GB of FASTA.

Each build has a process of its own, with no workers. Needs 2 GB in the temporary folder.
"""

import concurrent.futures as futures
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jaxprec.data import SequenceOptions
from jaxprec.data.sequences.prepared import Prepared
from jaxprec.data.tokenizers import ByteTokenizer

MEGABYTES = (100, 300, 1000)


def bases(megabytes: int) -> Iterator[bytes]:
    random = np.random.default_rng(0)
    return (random.bytes(10**6).translate(b"ACGT" * 64) for _ in range(megabytes))


def one_line(megabytes: int) -> Iterator[bytes]:
    yield b">chromosome\n"
    yield from bases(megabytes)


def short_records(megabytes: int) -> Iterator[bytes]:
    for letters in bases(megabytes):
        records = np.frombuffer(letters, np.uint8).reshape(-1, 250).copy()
        records[:, :7] = list(b"\n>read\n")
        yield records.tobytes()


def build(path: Path) -> str:
    cache = str(path.with_name("cache"))
    options = SequenceOptions(path=str(path), seq_len=8192, alphabet="dna", cache_dir=cache)
    start, cpu = time.perf_counter(), time.process_time()
    Prepared(options, ByteTokenizer()).rows(masked=False)
    seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    return f"{seconds:6.2f} s, {cpu:6.2f} s of CPU, {peak / 1e6:4.0f} MB at the peak"


def main() -> None:
    for make in (one_line, short_records):
        for megabytes in MEGABYTES:
            with (
                tempfile.TemporaryDirectory() as folder,
                futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
            ):
                with (path := Path(folder) / "input.fa").open("wb") as file:
                    file.writelines(make(megabytes))
                result = process.submit(build, path).result()
                print(f"{make.__name__:<14}{megabytes:5} MB: {result}", flush=True)


if __name__ == "__main__":
    main()
