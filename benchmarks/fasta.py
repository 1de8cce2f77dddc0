"""FASTA to a finished token cache, against needletail's parse of the same file.

Ours is a whole first build in one process: parsing, checks, hashes, token counts, and the cache
written and synced to disk. needletail's is each record's sequence as a Python string, and no more.
Needs the `bench` extra.
"""

import itertools
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import needletail
import numpy as np
from timing import describe_machine, race, report_ratio

from jaxprec.data import SequenceOptions
from jaxprec.data.sequences.prepared import load_tokens
from jaxprec.data.tokenizers import ByteTokenizer

SIZE = 100_000_000
ROUNDS = 7


def wrapped(letters: bytes, width: int) -> bytes:
    return b"".join(letters[at : at + width] + b"\n" for at in range(0, len(letters), width))


def bases(random: np.random.Generator, count: int) -> np.ndarray:
    return np.frombuffer(b"ACGT", np.uint8)[random.integers(4, size=count, dtype=np.uint8)]


def genome(random: np.random.Generator) -> Iterator[bytes]:
    """Eight chromosomes, half soft-masked, each with a gap."""
    for number in range(8):
        letters = bases(random, SIZE // 8)
        letters |= np.repeat(random.integers(2, size=len(letters) // 250, dtype=np.uint8) * 32, 250)
        letters[1_000_000:1_500_000] = ord("N")
        yield b">chr%d\n" % number + wrapped(letters.tobytes(), 60)


def transcripts(random: np.random.Generator) -> Iterator[bytes]:
    """Records of 50 to 550 bases."""
    letters = bases(random, SIZE).tobytes()
    ends = np.cumsum(random.integers(50, 551, SIZE // 345)).tolist()
    for number, (start, end) in enumerate(itertools.pairwise([0, *ends])):
        yield b">seq%d a short description\n" % number + wrapped(letters[start:end], 60)


def counting_cpu(work: Callable[[], int], seconds: list[float]) -> Callable[[], None]:
    def counted() -> None:
        start = time.process_time()
        work()
        seconds.append(time.process_time() - start)

    return counted


def compare(path: Path, kind: str) -> None:
    caches, tokenizer = (path.with_name(f"cache{n}") for n in itertools.count()), ByteTokenizer()

    def parse() -> int:
        return sum(len(record.seq) for record in needletail.parse_fastx_file(str(path)))

    def tokenize() -> int:
        new = str(next(caches))
        options = SequenceOptions(path=str(path), seq_len=8192, alphabet="dna", cache_dir=new)
        return load_tokens(str(path), options, tokenizer).total

    assert parse() == tokenize()
    their_cpu, our_cpu = [], []
    rivals = {
        "needletail": counting_cpu(parse, their_cpu),
        "token cache": counting_cpu(tokenize, our_cpu),
    }
    theirs, ours = race(rivals, ROUNDS).values()
    report_ratio(f"FASTA, {kind}, speed over needletail's", theirs, ours, "0.5 or more")
    report_ratio(
        f"FASTA, {kind}, by CPU time", their_cpu[-ROUNDS:], our_cpu[-ROUNDS:], "0.5 or more"
    )


def main() -> None:
    print(describe_machine())
    for make in (genome, transcripts):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "input.fa"
            with path.open("wb") as file:
                file.writelines(make(np.random.default_rng(0)))
                # Or the first rounds would wait for the disk to take the input.
                file.flush()
                os.fsync(file.fileno())
            print(f"{make.__name__}, {path.stat().st_size / 1e6:.0f} MB")
            compare(path, make.__name__)


if __name__ == "__main__":
    main()
