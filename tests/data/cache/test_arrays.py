import pickle

import numpy as np
import pytest

from jaxprec.data.cache.arrays import Array, Extent, new_array, open_array

ENTRY = np.dtype([("at", "<i8"), ("other", "<u2")])


@pytest.mark.parametrize("length", [0, 1, 4091, 4092, 4093, 30_000])
def test_an_array_on_disk_reads_and_searches_as_numpy_does(tmp_path, length):
    """4,092 entries fill five blocks exactly, and some lie across two."""
    random, expected = np.random.default_rng(length), np.zeros(length, ENTRY)
    expected["at"], expected["other"] = np.cumsum(random.integers(3, size=length)), range(length)
    with new_array(tmp_path / "a") as writer:
        for piece in np.split(expected, np.sort(random.integers(length + 1, size=5))):
            writer.write(piece.tobytes())
    array = pickle.loads(pickle.dumps(open_array(tmp_path / "a", ENTRY)))
    assert len(array) == length
    assert b"".join(block.tobytes() for block in array.blocks(999)) == expected.tobytes()
    for start, size in random.integers(length + 3, size=(50, 2)):
        assert array.read(start, size).tobytes() == expected[start : start + size].tobytes()
        found = array.bisect_right(start - 1, "at")
        assert found == expected["at"].searchsorted(start - 1, "right")


def test_extents_are_read_end_to_end(tmp_path):
    for name, first in [("a", 0), ("b", 100)]:
        with new_array(tmp_path / name) as writer:
            writer.write(np.arange(first, first + 9, dtype="<u2").tobytes())
    extents = [("b", 7, 2), ("a", 5, 0), ("a", 3, 2), ("b", 0, 2)]
    array = Array([Extent(tmp_path / name, *at) for name, *at in extents], "<u2")
    assert array.read(1, 4).tolist() == [108, 3, 4, 100]
