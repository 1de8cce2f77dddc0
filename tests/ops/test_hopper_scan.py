"""The Hopper scan in the interpreter, with race detection on, against a recurrence in NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxprec.errors import InputError
from jaxprec.ops import hopper_scan
from jaxprec.ops.hopper_scan.decays import COARSE, FINE, FROM_START, TO_END, decay_table
from jaxprec.ops.hopper_scan.tiles import OLDEST_INTERPRETER, Tiles
from support import BF16, F32, f64, relative_error, with_gradients

pytestmark = pytest.mark.skipif(
    jax.__version_info__ < OLDEST_INTERPRETER, reason="needs jax 0.12.1"
)

NAMES = "y", "x", "dt", "a", "b", "c", "skip"
# Two or three roundings to BF16, each of which costs a sum of random terms 0.17%.
TOLERANCE = 0.005
slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive


def inputs(rows=2, tokens=150, heads=4, groups=2, size=128):
    """The decays are weak enough for a state to outlast several chunks."""
    rng = np.random.default_rng(0)
    x, dy = rng.normal(size=(2, rows, tokens, heads, 64)).astype(BF16)
    b, c = rng.normal(size=(2, rows, tokens, groups, size)).astype(BF16)
    dt = np.exp(rng.uniform(np.log(1e-3), np.log(0.1), (rows, tokens, heads))).astype(F32)
    a, skip = -np.geomspace(0.2, 8, heads).astype(F32), rng.normal(size=heads).astype(F32)
    # The first row is one document. Others open inside a chunk, on its last token and on its first.
    segments = np.ones((rows, tokens), np.int32)
    segments[1:] = np.searchsorted([20, 63, 64, 100], np.arange(tokens), "right") % 2
    return {"x": x, "dt": dt, "a": a, "b": b, "c": c, "skip": skip, "segments": segments, "dy": dy}


def token_by_token(segments, **floats):
    x, dt, a, b, c, skip, dy = (f64(floats[name]) for name in (*NAMES[1:], "dy"))
    (rows, tokens, heads, width), (groups, size) = x.shape, b.shape[2:]
    b, c = (v.repeat(heads // groups, 2) for v in (b, c))
    decay = np.exp(dt * a) * (segments == np.roll(segments, 1, 1))[..., None]
    states = np.zeros((rows, tokens + 1, heads, width, size))
    d_states = np.einsum("bthp,bthn->bthpn", dy, c)
    for t in range(tokens):
        written = np.einsum("bh,bhp,bhn->bhpn", dt[:, t], x[:, t], b[:, t])
        states[:, t + 1] = decay[:, t, :, None, None] * states[:, t] + written
    for t in range(tokens - 1, 0, -1):
        d_states[:, t - 1] += decay[:, t, :, None, None] * d_states[:, t]
    d_log = decay * np.einsum("bthpn,bthpn->bth", d_states, states[:, :-1])
    d_written = np.einsum("bthpn,bthn->bthp", d_states, b)

    def by_group(v):
        return v.reshape(rows, tokens, groups, -1, size).sum(3)

    return {
        "y": np.einsum("bthpn,bthn->bthp", states[:, 1:], c) + skip[:, None] * x,
        "x": dt[..., None] * d_written + skip[:, None] * dy,
        "dt": (x * d_written).sum(-1) + a * d_log,
        "a": (dt * d_log).sum((0, 1)),
        "size of a's terms": np.abs(dt * d_log).sum((0, 1)),
        "b": by_group(np.einsum("bthpn,bthp->bthn", d_states, dt[..., None] * x)),
        "c": by_group(np.einsum("bthpn,bthp->bthn", states[:, 1:], dy)),
        "skip": (x * dy).sum((0, 1, 3)),
    }


def interpreted(segments, dy, tiles=None, **floats):
    """y, and each gradient under its operand's name."""

    def scan(*operands):
        return hopper_scan.scan(*operands, segments, tiles=tiles, interpret=True)

    results = with_gradients(scan, *(floats[name] for name in NAMES[1:]), cotangent=dy)
    return dict(zip(NAMES, jax.device_get(results), strict=True))


@functools.cache
def usual_results():
    return interpreted(**inputs())


def assert_close(actual, expected, names=NAMES):
    errors = {name: relative_error(actual[name], expected[name]) for name in names}
    assert all(error < TOLERANCE for error in errors.values()), errors


@slow
def test_packed_rows_and_their_gradients_follow_the_recurrence():
    given, actual = inputs(), usual_results()
    assert_close(actual, token_by_token(**given))
    assert all(actual[name].dtype == given[name].dtype for name in NAMES[1:])


@exhaustive
@pytest.mark.parametrize(
    "sizes", [(1, 1, 1, 1, 64), (1, 64, 3, 1, 128), (1, 330, 2, 1, 64), (1, 70, 8, 1, 64)], ids=str
)
def test_other_sizes(sizes):
    given = inputs(*sizes)
    actual, expected = interpreted(**given), token_by_token(**given)
    assert_close(actual, expected, set(NAMES) - {"a"})
    # This is a sum of terms of either sign. For 330 tokens it happens to be a twentieth of its
    # usual size, with the usual error; for one token it is zero.
    assert (abs(actual["a"] - expected["a"]) <= TOLERANCE * expected["size of a's terms"]).all()


@slow
def test_a_strong_decay_among_weak_ones_spoils_no_gradient():
    given = inputs()
    # Each head forgets all but e^-15 of its state at one token, and all of it at another.
    given["dt"][0, 70] = -15 / given["a"]
    given["dt"][1, 110] = 1e6
    given["x"][0, 70] = given["x"][1, 110] = 0
    actual, expected = interpreted(**given), token_by_token(**given)
    assert_close(actual, expected)
    # Elsewhere, dx and dB are dwarfed by those of the two tokens.
    is_weak = given["dt"].max(-1) < 1
    for name in ("x", "b"):
        assert relative_error(actual[name][is_weak], expected[name][is_weak]) < TOLERANCE
    # With no x, this gradient is the strong decay's alone, a millionth of the others.
    assert relative_error(actual["dt"][0, 70], expected["dt"][0, 70]) < 10 * TOLERANCE
    assert not actual["dt"][1, 110].any()


@exhaustive
def test_a_document_changes_no_bit_of_the_others():
    given, changed = inputs(), np.s_[1, 64:100]
    for name in ("x", "dt", "b", "c", "dy"):
        given[name][changed] *= 37
    actual, is_other = interpreted(**given), np.ones(given["segments"].shape, bool)
    is_other[changed] = False
    for name in ("y", "x", "dt", "b", "c"):
        np.testing.assert_array_equal(actual[name][is_other], usual_results()[name][is_other], name)
        assert (actual[name][changed] != usual_results()[name][changed]).any()


@exhaustive
@pytest.mark.parametrize("tiles", [Tiles(1, 4, 2), Tiles(2, 1, 1)], ids=str)
def test_tiles_change_no_bit(tiles):
    for name, actual in interpreted(**inputs(), tiles=tiles).items():
        np.testing.assert_array_equal(actual, usual_results()[name], name)


@exhaustive
@pytest.mark.parametrize("name", ["x", "dt", "b"])
def test_a_nan_comes_out(name):
    given = inputs()
    given[name][0, 3, 0] = np.nan
    assert np.isnan(f64(interpreted(**given)["y"][0, -1, 0])).all()


def test_the_forward_pass_alone_carries_a_state_round_the_ring():
    given = inputs(rows=1, tokens=200, heads=2, groups=1)
    operands = (given[name] for name in (*NAMES[1:], "segments"))
    y = jax.jit(functools.partial(hopper_scan.scan, interpret=True))(*operands)
    assert relative_error(y, token_by_token(**given)["y"]) < TOLERANCE


def test_weak_decays_after_a_strong_one_keep_their_precision():
    dt, opens = np.full((1, 1, 64), 1e-5, F32), np.zeros((1, 64), bool)
    dt[..., :40] = 1e6
    table = np.asarray(decay_table(jnp.asarray(dt), -jnp.ones(1, F32), jnp.asarray(opens)))[0, 0]
    gaps = np.diff(table[COARSE]) + np.diff(table[FINE])
    np.testing.assert_allclose(gaps[39:], -1e-5 / np.log(2), rtol=1e-4)
    np.testing.assert_allclose(table[TO_END, 39:], np.exp(-1e-5 * np.arange(25))[::-1], rtol=3e-7)
    assert not table[FROM_START].any()


@pytest.mark.parametrize(
    ("x", "b", "dtype", "reason"),
    [
        ((4, 64), (2, 128), F32, "BF16 activations, not float32"),
        ((4, 32), (2, 128), BF16, "heads of 64, not 32"),
        ((4, 64), (2, 16), BF16, "a state of 64 or 128, not 16"),
        ((4, 64), (3, 128), BF16, "not 4 heads in 3"),
    ],
)
def test_other_shapes_are_refused(x, b, dtype, reason):
    x, b, per_head = jnp.ones((1, 8, *x), dtype), jnp.ones((1, 8, *b), dtype), jnp.ones(4, F32)
    assert reason in hopper_scan.obstacle(x, b)
    with pytest.raises(InputError, match=reason):
        hopper_scan.scan(x, jnp.ones((1, 8, 4)), -per_head, b, b, per_head, jnp.ones((1, 8), int))


@pytest.mark.parametrize(("version", "interpret"), [((0, 10, 2), False), ((0, 11, 2), True)])
def test_an_older_jax_is_refused(version, interpret, monkeypatch):
    x, b = (jax.ShapeDtypeStruct((1, 8, 2, width), BF16) for width in (64, 128))
    assert hopper_scan.obstacle(x, b, interpret=interpret) is None
    monkeypatch.setattr(jax, "__version_info__", version)
    assert "needs jax" in hopper_scan.obstacle(x, b, interpret=interpret)


@pytest.mark.parametrize("fields", [(3, 2, 2), (2, 4, 2), (1, 5, 2), (2, 0, 2), (2, 2, 4)])
def test_tiles_that_do_not_fit_are_refused(fields):
    with pytest.raises(InputError, match=r"registers|Shared memory"):
        Tiles(*fields)
