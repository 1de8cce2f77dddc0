import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

from jaxprec import train
from jaxprec.parallel.exchange import plan_exchange, send_rows
from support import relative_error
from support.training import dna_batch, make_steps, step_gradients, tiny_nemotron

# Three devices own two experts each. One expert gets nothing, and one device sends nothing.
LOADS = np.array([[3, 0, 1, 0, 0, 2], [0, 0, 0, 0, 0, 0], [4, 1, 2, 0, 1, 0]], np.int32)


def experts_only(policy="fp32", **changes):
    return tiny_nemotron(policy, **{"pattern": "E", "mtp_depth": 0, "num_experts": 6} | changes)


@pytest.mark.parametrize(
    ("room", "first_device", "overflow"),
    [(9, [1, 2, 3, 17, 18, 19, 20, 21, 0], 0), (5, [1, 2, 3, 17, 18], 3)],
)
def test_rows_arrive_by_expert_and_come_back_in_place(room, first_device, overflow):
    @jax.jit
    @jax.shard_map(
        mesh=train.make_mesh(data=1, expert=3),
        in_specs=P("expert"),
        out_specs=P("expert"),
        check_vma=False,
    )
    def there_and_back(rows, load):
        plan = plan_exchange(load[0], ("expert",), room)
        arrived = send_rows(rows, plan.out, plan.back, ("expert",), 8, room)
        returned = send_rows(arrived, plan.back, plan.out, ("expert",), room, 8)
        return arrived.T, returned.T, plan.group_sizes[None], plan.overflow[None]

    arrived, returned, sizes, lost = there_and_back(jnp.arange(1.0, 25)[:, None], LOADS)
    assert arrived[0].tolist() == first_device
    assert arrived[1:, :4].tolist() == [[4, 22, 23, 0], [24, 5, 6, 0]]
    assert sizes.tolist() == [[7, 1] if room == 9 else [5, 0], [3, 0], [1, 2]]
    assert lost.tolist() == [overflow, 0, 0]
    kept = [*range(1, 7), *range(17, 25)]
    expected = [n * (n in kept and not (overflow and n in (19, 20, 21))) for n in range(1, 25)]
    assert returned.ravel().tolist() == expected


@pytest.mark.whole_steps
def test_three_owners_each_cut_in_two_give_one_devices_gradients():
    batch, mesh = dna_batch(0, rows=6), {"expert": 3, "fsdp": 2}
    exact = step_gradients(experts_only(), batch)
    assert relative_error(step_gradients(experts_only(), batch, **mesh), exact) < 1e-5
    alone, spread = (
        relative_error(step_gradients(experts_only("mxfp8"), batch, "bfloat16", **axes), exact)
        for axes in ({}, mesh)
    )
    assert spread < 2 * alone
    kernel = make_steps(experts_only(), **mesh).abstract_state.params["layers"][0]["mixer"][
        "experts"
    ]["up"]["kernel"]
    assert kernel.sharding.shard_shape(kernel.shape) == (2, 8, 32)


@pytest.mark.whole_steps
def test_a_row_that_finds_no_room_is_reported_and_its_step_changes_nothing(tmp_path, capsys):
    model = experts_only(expert_capacity=1.5)
    model.layers[0].mixer.router.bias.set_value(jnp.array([9.0, 9, 0, 0, 0, 0]))
    before = jax.device_get(nnx.state(model))
    options = {"steps": 5, "run_dir": tmp_path, "mesh": train.make_mesh(data=1, expert=2)}
    # 168 tokens choose two experts each, and the device that owns both has room for 288.
    with pytest.raises(RuntimeError, match=r"Step 2 was skipped: 48 rows .* model.expert_capacity"):
        train.fit(
            model, train.CausalLM(), optax.sgd(0.1), dna_batch, max_skipped_steps=2, **options
        )
    assert "Step 1 was skipped" in capsys.readouterr().err
    assert relative_error(nnx.state(model), before) == 0


def test_experts_that_the_axis_does_not_divide_are_refused_with_the_nearest_size():
    with pytest.raises(ValueError, match=r"does not divide the 6 experts.* is 3"):
        make_steps(experts_only(), expert=4)
