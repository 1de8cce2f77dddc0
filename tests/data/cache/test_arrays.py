import itertools
import pickle

import numpy as np
import pytest

from jaxprec.data.cache.arrays import Array, Extent, Table, load_array, new_array


@pytest.mark.parametrize("length", [0, 1, 1022, 1023, 1024, 30_000])
def test_a_table_on_disk_reads_and_searches_as_numpy_does(tmp_path, length):
    """1,023 rows fill two blocks exactly, and one lies across both."""
    random = np.random.default_rng(length)
    expected = np.stack([np.cumsum(random.integers(3, size=length)), np.arange(length)], 1)
    with new_array(tmp_path / "a") as writer:
        for piece in np.split(expected, np.sort(random.integers(length + 1, size=5))):
            writer.write(piece.tobytes())
    table = Table(tmp_path / "a", 2)
    assert len(table) == length
    assert b"".join(block.tobytes() for block in table.blocks(999)) == expected.tobytes()
    assert load_array(tmp_path / "a", np.int64).tobytes() == expected.tobytes()
    for start, size in random.integers(length + 3, size=(50, 2)).tolist():
        assert table.read(start, size).tobytes() == expected[start : start + size].tobytes()
        first = max(expected[:, 0].searchsorted(start - 1, "right") - 1, 0)
        found = itertools.islice(table.rows_from(start - 1), 300)
        assert list(map(list, found)) == expected[first : first + 300].tolist()


def test_extents_are_read_end_to_end(tmp_path):
    for name, first in [("a", 0), ("b", 100)]:
        with new_array(tmp_path / name) as writer:
            writer.write(np.arange(first, first + 9, dtype="<u2").tobytes())
    extents = [("b", 7, 2), ("a", 5, 0), ("a", 3, 2), ("b", 0, 2)]
    array = Array([Extent(tmp_path / name, *at) for name, *at in extents], "<u2")
    assert pickle.loads(pickle.dumps(array)).read(1, 4).tolist() == [108, 3, 4, 100]
