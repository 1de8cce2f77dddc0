"""The CPU time and the peak memory of `jaxprec prepare` for each format, and a batch's time.

    python benchmarks/reading.py [--megabytes 100 1000] [--kinds genome ...]

Each file has a process of its own, with no workers. Parquet needs the `parquet` extra. Needs twice
the larger size on disk.
"""

import argparse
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
from jaxprec.data.sequences.prepared import Prepared, load_tokens
from jaxprec.data.tokenizers import ByteTokenizer

FILES = {
    "genome": "genome.fa",
    "reads": "reads.fa",
    "text": "book.txt",
    "jsonl": "rows.jsonl",
    "parquet": "rows.parquet",
}
SEQ_LEN, BATCH_SIZE, BATCHES = 8192, 8, 100


def lines(megabytes: int, letters: bytes, width: int) -> Iterator[np.ndarray]:
    """Random ones, a megabyte at a time, each with its newline."""
    random, table = np.random.default_rng(0), (letters * 256)[:256]
    for _ in range(megabytes):
        text = bytearray(random.bytes(10**6 // width * width).translate(table))
        (block := np.frombuffer(text, np.uint8).reshape(-1, width))[:, -1] = ord("\n")
        yield block


def content(kind: str, megabytes: int) -> Iterator[bytes]:
    """A soft-masked chromosome, reads of 243 bases, one text, or documents of a kilobyte."""
    if kind == "genome":
        yield b">chromosome\n"
    letters = {"genome": b"ACGTacgt", "reads": b"ACGT"}.get(kind, b"etaoin shrdlu")
    for block in lines(megabytes, letters, {"reads": 250, "genome": 61}.get(kind, 1000)):
        if kind == "reads":
            block[:, :6] = list(b">read\n")
        if kind == "jsonl":
            block[:, :10], block[:, -3:-1] = list(b'{"text": "'), list(b'"}')
        yield block.tobytes()


def write(path: Path, kind: str, megabytes: int) -> None:
    with path.open("wb") as file:
        if kind != "parquet":
            file.writelines(content(kind, megabytes))
            return
        import pyarrow.parquet

        schema = pyarrow.schema({"text": pyarrow.string()})
        with pyarrow.parquet.ParquetWriter(file, schema) as writer:
            for text in content(kind, megabytes):
                writer.write_table(pyarrow.table({"text": text.decode().splitlines()}))


def measure(path: Path) -> str:
    alphabet, cache = "dna" if path.suffix == ".fa" else "text", str(path.with_name("cache"))
    options = SequenceOptions(path=str(path), seq_len=SEQ_LEN, alphabet=alphabet, cache_dir=cache)

    def used(since: float) -> str:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        megabytes = peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
        return f"{time.process_time() - since:5.2f} s, {megabytes:3.0f} MB"

    start = time.process_time()
    load_tokens(options.path, options, ByteTokenizer())
    tokenizing = used(start)
    rows, _ = Prepared(options, ByteTokenizer()).rows(masked=False)
    preparing = used(start)
    batches = np.random.default_rng(0).integers(len(rows), size=(BATCHES, BATCH_SIZE)).tolist()
    start = time.process_time()
    for indices in batches:
        rows.batch(indices)
    batch = 1000 * (time.process_time() - start) / BATCHES
    return f"tokenizing {tokenizing}; all of prepare {preparing}; a batch {batch:.1f} ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--kinds", nargs="+", choices=FILES, default=list(FILES))
    arguments, spawn = parser.parse_args(), multiprocessing.get_context("spawn")
    for kind in arguments.kinds:
        for megabytes in arguments.megabytes:
            with (
                tempfile.TemporaryDirectory() as folder,
                futures.ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as process,
            ):
                # Not here: a new process counts its parent's memory in its own peak.
                process.submit(write, path := Path(folder, FILES[kind]), kind, megabytes).result()
                result = process.submit(measure, path).result()
                print(f"{kind:<8}{megabytes:5} MB: {result}", flush=True)


if __name__ == "__main__":
    main()
