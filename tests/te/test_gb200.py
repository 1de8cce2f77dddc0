"""Programs compiled for GB200 with no device. Nothing here runs."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxprec as jp
from jaxprec.configs import find_recipe
from jaxprec.models import _BUILT_IN
from jaxprec.train import make_mesh
from jaxprec.train.parts import Parts
from jaxprec.train.recipe import load_recipe
from jaxprec.train.step import Steps
from support import AXIS_TYPES, BF16

pytestmark = pytest.mark.te


def compile_for(mesh, backend, fn, *shapes):
    with (
        jp.mxfp8.use_backend(backend, device=mesh.devices.flat[0]),
        jax.sharding.use_abstract_mesh(mesh.abstract_mesh),
    ):
        return fn.trace(*shapes).lower(lowering_platforms=("cuda",)).compile()


def count_calls(text, kernel):
    return len(re.findall(f'custom_call_target="te_{kernel}_ffi"', text))


def collectives(text, kind):
    """The dtype and size of every array that collectives of this kind return."""
    results = re.findall(rf"= (.*?) {kind}(?:-start)?\(", text)
    arrays = re.findall(r"(\w+)\[([\d,]*)\]", " ".join(results))
    return [(dtype, np.prod([int(n) for n in dims.split(",") if n])) for dtype, dims in arrays]


def test_the_whole_og2_7b_step_compiles_for_72_gb200s(rack):
    recipe = load_recipe(find_recipe("og2-7b"), ["data.path=unused", "train.batch_size=576"])
    parts, mesh = Parts(recipe, _BUILT_IN), make_mesh(**recipe.mesh.model_dump(), devices=rack)
    assert dict(mesh.shape) == {"data": 9, "fsdp": 8, "expert": 1, "tensor": 1}
    steps = Steps(
        nnx.eval_shape(parts.build_model),
        parts.task,
        parts.optimizer,
        mesh,
        grad_dtype=parts.policy.grad_dtype,
        microbatches=recipe.train.microbatches,
    )
    rows = jax.ShapeDtypeStruct((576, 8192), jnp.int32, sharding=steps.batch_sharding)
    batch = dict.fromkeys(["input_ids", "segment_ids", "labels"], rows)
    compiled = compile_for(mesh, "te", steps.train, steps.abstract_state, batch)
    text = compiled.as_text()

    # 30 layers are one scan over four kernels: each has a forward GEMM and two backward, and all
    # but the last, whose result no gradient needs, are computed again.
    assert count_calls(text, "gemm_v2") == 4 * 3 + 3
    assert count_calls(text, "dbias_quantize") >= 30 * 4 + 4 * 2
    assert "u8" in {dtype for dtype, _ in collectives(text, "all-gather")}
    assert {dtype for dtype, _ in collectives(text, "all-to-all")} == {"u16"}
    # Scalars are all-reduced, but no gradient: together they are less than the smallest leaf.
    assert sum(size for _, size in collectives(text, "all-reduce")) < 4096
    assert not collectives(text, "reduce-scatter")
    memory = compiled.memory_analysis()
    print(f"state {memory.argument_size_in_bytes:,}, temporaries {memory.temp_size_in_bytes:,}")
    assert memory.argument_size_in_bytes == pytest.approx(8 * 6_981_685_248 / 8, rel=0.01)
    assert memory.argument_size_in_bytes + memory.temp_size_in_bytes < 0.9 * 186e9


@pytest.mark.parametrize("axis_type", AXIS_TYPES)
def test_a_layer_of_any_shape_compiles_in_a_users_mesh_and_gathers_no_tokens(rack, axis_type):
    mesh = Mesh(np.array(rack), ("batch",), axis_types=(axis_type,))

    def loss(x, w):
        y = jp.mxfp8.dot_general(x.astype(BF16), w, (((2,), (0,)), ((), ())), None, BF16)
        return jnp.square(y.astype(jnp.float32)).sum()

    x = jax.ShapeDtypeStruct((72, 50, 200), BF16, sharding=NamedSharding(mesh, P("batch")))
    w = jax.ShapeDtypeStruct((200, 70), jnp.float32, sharding=NamedSharding(mesh, P()))
    # With no back end forced, a Blackwell gets Transformer Engine.
    text = compile_for(mesh, "auto", jax.jit(jax.grad(loss, (0, 1))), x, w).as_text()
    assert (count_calls(text, "dbias_quantize"), count_calls(text, "gemm_v2")) == (3, 3)
    assert not collectives(text, "all-gather")
    assert {dtype for dtype, _ in collectives(text, "all-reduce")} == {"f32"}


def test_grouped_dot_uses_the_native_gemm_forward_and_backward(rack):
    mesh = Mesh(np.array(rack[:1]), ("only",))

    def loss(x, kernels, sizes):
        return jnp.square(jp.grouped_dot(x, kernels, sizes, "mxfp8").astype(jnp.float32)).sum()

    shapes = [((500, 200), BF16), ((4, 200, 70), jnp.float32), ((4,), jnp.int32)]
    shapes = [jax.ShapeDtypeStruct(*shape, sharding=NamedSharding(mesh, P())) for shape in shapes]
    text = compile_for(mesh, "te", jax.jit(jax.grad(loss, (0, 1))), *shapes).as_text()
    assert count_calls(text, "gemm_v2") == 3
