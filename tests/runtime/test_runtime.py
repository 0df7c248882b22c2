"""Hand-written kernels through the bridge: on the GPU where JAX has one, and on the emulator elsewhere."""

import dataclasses
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusetrace as ft
from fusetrace.errors import CompileError, KernelError
from fusetrace.ir.target import Target
from fusetrace.runtime import backends, bridge, execute, ffi, nvrtc, shortcut
from tests.runtime.handwritten import apply, handwritten

DOUBLE = handwritten("double_it", "if (i >= 1000) return; out[i] = 2 * __ldg(in + i);", grid=11, block=100)
INCREMENT = handwritten("increment_evens", "if (i % 2 == 0) out[i] += 1;", grid=2)

SHUFFLES = """
  out[3 * i] = shuffle_xor(in[i], 5);
  out[3 * i + 1] = shuffle_up(in[i], 3);
  out[3 * i + 2] = shuffle_from(in[i], 7 * t % 32);"""

ROW_SUM = handwritten(
    "row_sum",
    """
  float sum = in[i];
  #pragma unroll
  for (int step = 16; step > 0; step /= 2) sum += shuffle_xor(sum, step);
  if (t % 32 == 0) shared[t / 32] = sum;
  __syncthreads();
  if (t >= 32) return;
  sum = shared[t];
  for (int step = 16; step > 0; step /= 2) sum += shuffle_xor(sum, step);
  if (t == 0) out[blockIdx.x] = sum;""",
    grid=3,
    block=1024,
    shared_bytes=128,
)

ATOMICS = handwritten(
    "atomics",
    """
  atomicAdd((int*)out, -i);
  atomicAdd(out + 1, 3u);
  atomicAdd((unsigned long long*)(out + 2), 1ull << 31);
  atomicAdd((double*)(out + 4), 0.25);
  atomicAdd((float*)out + 6, 0.5f);
  atomicOr(out + 7, 1u << i % 20);
  atomicAnd(out + 8, ~(1u << i % 20));
  for (unsigned seen = 0, old; (old = atomicCAS(out + 9, seen, max(seen, (unsigned)min(i, 77)))) != seen;) seen = old;
  atomicCAS((unsigned long long*)(out + 10), 0ull, 5ull << 32);""",
    grid=2,
    block=64,
    element="unsigned",
)


def cluster_sum(cluster):
    """Each block sends its values to every block of its cluster, which adds them up."""
    body = f"""
  cluster_arrive();
  const float value = in[i];
  cluster_wait();
  for (int rank = 0; rank < {cluster}; ++rank) *cluster_peer(shared + blockIdx.x % {cluster} * 64 + t, rank) = value;
  cluster_sync();
  float sum = 0;
  for (int rank = 0; rank < {cluster}; ++rank) sum += shared[rank * 64 + t];
  out[i] = sum;"""
    return handwritten("cluster_sum", body, grid=2 * cluster, block=64, cluster=cluster, shared_bytes=256 * cluster)


def ramp(size):
    return np.arange(size, dtype=np.float32)


def test_a_launch_runs_inside_and_outside_jit():
    x = ramp(1000)
    np.testing.assert_array_equal(apply(DOUBLE, x), 2 * x)
    np.testing.assert_array_equal(jax.jit(lambda x: apply(DOUBLE, x + 1) - 3)(x), 2 * x - 1)


def test_a_launch_runs_in_a_loop_and_under_vmap():
    x = ramp(1000)
    np.testing.assert_array_equal(jax.lax.fori_loop(0, 5, lambda _, x: apply(DOUBLE, x), x), 32 * x)
    np.testing.assert_array_equal(jax.vmap(lambda x: apply(DOUBLE, x))(np.stack([x, -x])), [2 * x, -2 * x])


def test_a_chain_of_launches_follows_new_buffers():
    @jax.jit
    def chain(x):
        for _ in range(12):
            x = apply(DOUBLE, x)
        return x

    results = [chain(ramp(1000) + offset) for offset in range(5)]
    for offset, result in enumerate(results):
        np.testing.assert_array_equal(result, (ramp(1000) + offset) * 2**12)


def test_an_aliased_result_starts_as_its_operand_and_leaves_the_caller_its_array():
    x = jnp.asarray(ramp(64))
    evens = np.arange(64) % 2 == 0
    np.testing.assert_array_equal(apply(INCREMENT, x, in_place=True), ramp(64) + evens)
    looped = jax.lax.fori_loop(0, 7, lambda _, x: apply(INCREMENT, x, in_place=True), x)
    np.testing.assert_array_equal(looped, ramp(64) + 7 * evens)
    np.testing.assert_array_equal(x, ramp(64))


def test_a_kernel_may_have_no_operands_and_several_results():
    kernel = handwritten("iotas", "((int*)buffers.at[0])[i] = i; out[i] = -i;")
    types = [jax.ShapeDtypeStruct((32,), dtype) for dtype in (np.int32, np.float32)]
    np.testing.assert_array_equal(bridge.launch(kernel, [], types, [], "auto"), [ramp(32), -ramp(32)])


def test_a_kernel_may_have_more_than_4_kb_of_parameters():
    body = "float sum = 0; for (int k = 0; k < 600; ++k) sum += ((const float*)buffers.at[k])[i]; out[i] = sum;"
    kernel = handwritten("many", body, buffers=601)
    operands = [ramp(32) + k for k in range(600)]
    (total,) = bridge.launch(kernel, operands, [jax.ShapeDtypeStruct((32,), np.float32)], [], "auto")
    np.testing.assert_array_equal(total, sum(operands))


def test_four_bit_arrays_are_packed_low_nibble_first():
    copy = handwritten("copy_bytes", "out[i] = in[i];", element="unsigned char")
    codes = (np.arange(64) * 7 % 16).astype(np.uint8)
    packed = codes[::2] | codes[1::2] << 4
    nibbles = jnp.asarray(codes, jnp.uint4)
    np.testing.assert_array_equal(apply(copy, nibbles, like=packed), packed)
    np.testing.assert_array_equal(apply(copy, packed, like=nibbles).astype(np.uint8), codes)


@pytest.mark.parametrize(
    ("element", "dtype"),
    [
        ("bool", np.bool_),
        ("int", np.int32),
        ("unsigned", np.uint32),
        ("float", np.float32),
        ("long long", np.int64),
        ("unsigned long long", np.uint64),
        ("double", np.float64),
    ],
)
def test_shuffles(element, dtype, rng, x64):
    x = rng.integers(0, 2 if dtype is np.bool_ else 2**62, 128).astype(dtype)
    kernel = handwritten("shuffles", SHUFFLES, grid=2, block=64, element=element)
    lane, warps = np.arange(32), x.reshape(4, 32)
    expected = warps[:, np.stack([lane ^ 5, np.where(lane < 3, lane, lane - 3), 7 * lane % 32], axis=1)]
    np.testing.assert_array_equal(apply(kernel, x, like=expected), expected)


def test_lanes_that_have_exited_do_not_hold_up_a_shuffle():
    kernel = handwritten("ragged", "if (i >= 40) return; out[i] = shuffle_xor(in[i], 1);", block=96)
    np.testing.assert_array_equal(apply(kernel, ramp(40)), np.arange(40) ^ 1)


def test_a_reduction_through_shuffles_and_shared_memory():
    x = ramp(3 * 1024).reshape(3, 1024)
    np.testing.assert_array_equal(apply(ROW_SUM, x, like=x[:, 0]), x.sum(axis=1))


def test_all_of_shared_memory_with_vector_accesses():
    size = backends.target_for("auto").shared_bytes_per_block
    body = f"""
  for (int k = t; k < {size // 16}; k += 250) shared[k] = in[k];
  __syncthreads();
  for (int k = t; k < {size // 16}; k += 250) {{
    uint4 words = shared[{size // 16 - 1} - k];
    pin(words.x);
    out[k] = make_uint4(words.w, words.z, words.y, words.x);
  }}"""
    kernel = handwritten("reverse", body, block=250, shared_bytes=size, element="uint4")
    np.testing.assert_array_equal(apply(kernel, ramp(size // 4)), ramp(size // 4)[::-1])


@pytest.mark.parametrize("cluster", [2, 3, 8, 16])
def test_clusters_share_memory(cluster):
    target = backends.target_for("auto")
    if target.cluster_size == 1 or (cluster > 8 and target.arch not in ("sm_90", "sm_100")):
        pytest.skip(f"{target.arch} has no clusters of {cluster}")
    x = ramp(2 * cluster * 64).reshape(2, cluster, 64)
    np.testing.assert_array_equal(apply(cluster_sum(cluster), x), x.sum(axis=1, keepdims=True).repeat(cluster, 1))


def test_atomics():
    start = np.zeros(12, np.uint32)
    start[8] = 2**32 - 1
    words = np.asarray(apply(ATOMICS, start, in_place=True))
    assert words.view(np.int32)[0] == -sum(range(128))
    assert words[[1, 7, 8, 9]].tolist() == [3 * 128, 2**20 - 1, 2**32 - 2**20, 77]
    assert words.view(np.uint64)[[1, 5]].tolist() == [128 << 31, 5 << 32]
    assert (words.view(np.float64)[2], words.view(np.float32)[6]) == (32, 64)


def test_arithmetic_is_neither_contracted_nor_flushed():
    kernel = handwritten("arithmetic", "out[0] = in[0] * in[0] - in[1]; out[1] = in[2] * in[3];", block=1)
    x = np.array([1 + 2**-12, 1 + 2**-11, 2**-100, 2**-40], np.float32)
    expected = np.array([0, 2**-140], np.float32)
    np.testing.assert_array_equal(np.asarray(apply(kernel, x, like=expected)).view(np.int32), expected.view(np.int32))


def test_kernels_are_told_apart_by_source_and_by_configuration():
    fill = handwritten("fill", "out[i] = 1;", block=16)
    variants = [fill, handwritten("fill", "out[i] = 2;", block=16), dataclasses.replace(fill, grid=(2, 1, 1))]
    bridge.prepare(variants + variants, "auto")
    assert [int(apply(kernel, np.zeros(32, np.float32), in_place=True).sum()) for kernel in variants] == [16, 32, 32]


def test_sizes_follow_the_pointers_and_tell_launches_apart():
    body = "if (i < 2) out[i] = (long long)buffers.at[2 + i];"
    kernel = handwritten("sizes", body, sizes=(0, 0))
    for sizes in ((3, 2**40), (-5, 2**40)):
        np.testing.assert_array_equal(apply(dataclasses.replace(kernel, sizes=sizes), ramp(2)), sizes)


def test_target_names_begin_with_fusetrace():
    text = jax.jit(lambda x: apply(DOUBLE, x)).lower(ramp(1000)).as_text()
    assert re.search(r"custom_call @fusetrace\w*\(.*double_it", text)


def test_threads_launch_at_once():
    def work(offset):
        x = ramp(3 * 1024).reshape(3, 1024) + offset
        return all(np.array_equal(apply(ROW_SUM, x, like=x[:, 0]), x.sum(axis=1)) for _ in range(5))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))


def test_every_device_runs_its_shard():
    mesh = jax.sharding.Mesh(jax.devices(), ("rows",))
    spec = jax.sharding.PartitionSpec("rows")
    sums = jax.shard_map(
        lambda x: apply(ROW_SUM, x, like=x[:, 0]), mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False
    )
    x = (ramp(mesh.size * 3 * 1024) % 1001).reshape(-1, 1024)
    np.testing.assert_array_equal(jax.jit(sums)(x), x.sum(axis=1))


def test_the_emulator_runs_beside_any_default_device():
    x = jax.device_put(ramp(1000), jax.devices("cpu")[0])
    np.testing.assert_array_equal(apply(DOUBLE, x, backend="emulator"), 2 * ramp(1000))


def test_a_compile_error_names_the_kernel_and_its_line():
    kernel = handwritten("misspelt", "// A comment.\n  out[i] = no_such_name;")
    line = kernel.source[: kernel.source.index("no_such_name")].count("\n") + 1
    with pytest.raises(CompileError, match=rf"(?s)kernel misspelt.*line {line}: .*no_such_name"):
        bridge.prepare([DOUBLE, kernel], "auto")


def test_too_much_shared_memory_is_refused_before_the_launch():
    with pytest.raises(KernelError, match="kernel double_it"):
        apply(dataclasses.replace(DOUBLE, shared_bytes=1 << 20), ramp(1000))


def test_the_wrong_number_of_buffers_is_refused():
    with pytest.raises(KernelError, match="kernel double_it takes 2 buffers, and got 1 operands and 0 results"):
        bridge.launch(DOUBLE, [ramp(1000)], [], [], "auto")


def test_a_failure_at_run_time_names_the_kernel_and_spoils_nothing():
    if backends.resolve_backend("auto") == "cuda":
        kernel = dataclasses.replace(DOUBLE, block=(512, 1, 1))  # past its launch bounds
    else:
        kernel = handwritten("double_it", "if (t == 0) __syncthreads();")
    with pytest.raises(jax.errors.JaxRuntimeError, match="KernelError: kernel double_it"):
        jax.jit(lambda x: apply(kernel, x))(ramp(1000)).block_until_ready()
    np.testing.assert_array_equal(apply(DOUBLE, ramp(1000)), 2 * ramp(1000))


@pytest.mark.parametrize("step", [1, 2], ids=["JAX", "strided NumPy"])
def test_running_out_of_memory_names_the_kernels(step):
    x = jnp.ones(4) if step == 1 else ramp(8)[::2]
    f = ft.jit(lambda x, target: jnp.exp(x))
    exhausted = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 16 bytes.")
    f._jit = mock.Mock(side_effect=exhausted, trace=f._jit.trace)
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"(?s)RESOURCE_EXHAUSTED.*kernels are fusetrace_exp"):
        f(x, target=None)


def test_eight_threads_compile_and_call_one_function():
    f = ft.jit(lambda x: (x - x.max(1, keepdims=True)).sum(1), fallback="error")

    def work(number):
        for rows in (2 + number % 2, 4):
            x = ramp(rows * 40).reshape(rows, 40) * number
            np.testing.assert_array_equal(f(x), (x - x.max(1, keepdims=True)).sum(1))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_an_executable_whose_kernel_is_unknown_fails_clearly():
    apply(DOUBLE, ramp(1000))
    target = f"fusetrace_{backends.resolve_backend('auto')}"
    call = jax.ffi.ffi_call(target, jax.ShapeDtypeStruct((1,), np.float32))
    with pytest.raises(jax.errors.JaxRuntimeError, match="a kernel that another process made"):
        jax.jit(lambda: call(key=np.int64(1)))().block_until_ready()


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("g++"), reason="the shortcut needs g++")
def test_a_launch_does_not_enter_python():
    x = ramp(1000)
    with mock.patch.object(ffi, "addresses", None):
        np.testing.assert_array_equal(apply(DOUBLE, x), 2 * x)


@pytest.mark.gpu
def test_a_launch_needs_no_shortcut():
    x = ramp(1000)
    with mock.patch.object(shortcut, "add"):
        np.testing.assert_array_equal(apply(dataclasses.replace(DOUBLE, grid=(13, 1, 1)), x), 2 * x)


@pytest.mark.gpu
def test_the_target_is_read_from_the_device():
    target = backends.target_for("cuda")
    device = jax.local_devices()[0]
    assert target.arch == "sm_" + device.compute_capability.replace(".", "")
    assert target.sm_count == device.core_count
    if device.device_kind == "NVIDIA H100 80GB HBM3":
        assert target == Target()


@pytest.mark.nvrtc
@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_100"])
def test_the_prelude_compiles_for(arch):
    kernels = [DOUBLE, ROW_SUM, ATOMICS, *([cluster_sum(8)] if arch != "sm_80" else [])]
    kernels += [handwritten("shuffles", SHUFFLES, element=name) for name in ("bool", "long long", "double")]
    for kernel in kernels:
        cubin = nvrtc.compile(kernel.source, arch)
        assert cubin.startswith(b"\x7fELF")
        assert kernel.name.encode() in cubin


@pytest.mark.nvrtc
def test_nvrtc_reports_registers_and_spills():
    (lean,) = nvrtc.resources(ROW_SUM.source, "sm_90").values()
    assert 4 < lean.registers <= 32
    assert (lean.stack_bytes, lean.spill_store_bytes, lean.spill_load_bytes) == (0, 0, 0)

    # 1024 threads get 64 registers each, and these hold 100 values across a barrier.
    body = """
  float kept[100];
  #pragma unroll
  for (int k = 0; k < 100; ++k) kept[k] = in[1024 * k + t];
  __syncthreads();
  #pragma unroll
  for (int k = 0; k < 100; ++k) out[1024 * k + t] = kept[k];"""
    greedy = nvrtc.resources(handwritten("greedy", body, block=1024).source, "sm_90")["greedy"]
    assert greedy.registers <= 64
    assert min(greedy.stack_bytes, greedy.spill_store_bytes, greedy.spill_load_bytes) >= 36 * 4


@pytest.mark.nvrtc
def test_an_nvrtc_error_gives_the_line_of_the_source():
    source = "// One.\n// Two.\nint three = four;"
    with pytest.raises(CompileError, match=r"line 3: error: .*four"):
        nvrtc.compile(source, "sm_90")


def test_long_passes_go_in_alternate_directions_and_give_the_same_bits(monkeypatch):
    small = ft.Target(sm_count=2, l2_bytes=1 << 14)
    x = np.arange(1 << 16, dtype=np.float32).reshape(256, 256) % 251

    def passes(x):
        for _ in range(3):
            x = jax.lax.optimization_barrier(x * 3 - x.max(1, keepdims=True))
        return x

    backwards, of = [], execute._Direction.of

    def recording(self, kernel):
        launched = of(self, kernel)
        backwards.append(launched.is_reversible and launched.sizes[-1])
        return launched

    monkeypatch.setattr(execute._Direction, "of", recording)
    np.testing.assert_array_equal(ft.jit(passes, target=small, fallback="error")(x), passes(x))
    assert backwards == [0, 1, 0]
