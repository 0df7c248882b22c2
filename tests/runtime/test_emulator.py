"""The emulator itself. Each planted bug is caught at its line, and the same kernel without the bug passes."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from fusetrace.errors import CompileError, KernelError
from fusetrace.runtime import gxx
from fusetrace.runtime.emulator import machine
from fusetrace.runtime.emulator.machine import EmulatedKernel
from tests.runtime.handwritten import aligned, emulate, handwritten

SIZE = 128
BUG = "/* bug */"
OPTIMISED = {"bytes_read": 1 << 30}

# name: (the body, with a hole; what fills it rightly; wrongly; the report). There are two blocks of 64 threads.
PLANTED = {
    "read past the end": ("out[i] = in[{}];", "i", "i + 1", r"out of bounds: 4-byte read at byte 512 of buffer 0"),
    "read before the start": ("out[i] = in[{}];", "i", "i - 1", r"out of bounds: 4-byte read at byte -4 of buffer 0"),
    "write past the end": ("out[{}] = 1;", "i", "i + 1", r"out of bounds: 4-byte write at byte 512 of buffer 1"),
    "wild read": ("out[i] = in[{}];", "i", "i + (1ll << 40)", "out of bounds"),
    "write to an input": ("out[i] = 0; {}[i] = 1;", "out", "((float*)in)", "write to an input"),
    "atomic on an input": ("out[i] = 0; atomicAdd({} + i, 1.0f);", "out", "(float*)in", "write to an input"),
    "misaligned vector load": (
        "out[i] = 0; if (i == 0) {{ uint4 v = __ldg((const uint4*)(in + {})); out[0] = v.x; }}",
        "4",
        "2",
        "misaligned.* 8 bytes past a multiple of 16",
    ),
    "misaligned vector store": (
        "out[i] = 0; if (i == 127) *(uint2*)(out + {}) = make_uint2(0, 0);",
        "2",
        "1",
        "misaligned.* 4 bytes past a multiple of 8",
    ),
    "misaligned atomic": ("out[i] = 0; atomicOr((unsigned*)((char*)out + {}), 0u);", "0", "2", "misaligned"),
    "vector store past the end": (
        "if (i < 32) ((uint4*)out)[{}] = make_uint4(1, 2, 3, 4);",
        "i",
        "i + 1",
        "out of bounds: .*write at byte 5[12]. of buffer 1",
    ),
    "register array overrun": (
        "float r[4] = {{}}; r[t % {}] = in[i]; out[i] = r[0];",
        "4",
        "5",
        "out of bounds: index 4 of an array",
    ),
    "division by zero": ("out[i] = 7 / (i + {});", "1", "0", "integer division by zero"),
    "shared overrun": (
        "shared[t + {}] = 1; out[i] = 0;",
        "0",
        "1",
        r"out of bounds: .* at byte 256 of block 0's shared",
    ),
    "shared underrun": (
        "shared[t - {}] = 1; out[i] = 0;",
        "0",
        "1",
        r"out of bounds: .* at byte -4 of block 0's shared",
    ),
    "unwritten shared": (
        "if (t < {}) shared[t] = 1; __syncthreads(); out[i] = shared[63];",
        "64",
        "63",
        "unwritten shared memory",
    ),
    "atomic on unwritten shared": (
        "if (t == 0) *(short*)shared = 1, atomicAdd((unsigned*)shared, 2u << {}); out[i] = 0;",
        "0",
        "16",
        "unwritten shared memory",
    ),
    "shared left by the last block": (
        "if (blockIdx.x < {}) shared[t] = 1; __syncthreads(); out[i] = shared[0];",
        "2",
        "1",
        "unwritten shared memory.* of block 1",
    ),
    "read after write": ("shared[t] = 1; {} out[i] = shared[t / 2];", "__syncthreads();", "", "race: read .* wrote"),
    "write after write": ("shared[t / {}] = t; out[i] = 0;", "1", "2", "race: write .* wrote"),
    "write after read": (
        "shared[t] = 1; __syncthreads(); out[i] = shared[63]; {} shared[t] = 2;",
        "__syncthreads();",
        "",
        "race: write .* thread 62 of block 0 read",
    ),
    "a shuffle is no barrier": (
        "shared[t] = 1; {}; out[i] = shared[t ^ 1];",
        "__syncthreads()",
        "shuffle_xor(t, 1)",
        "race: read",
    ),
    "barrier skipped": ("if (t < {}) __syncthreads(); out[i] = 0;", "64", "32", "divergent barrier.* has exited"),
    "two barriers": (
        "if (t < {}) __syncthreads(); else __syncthreads(); out[i] = 0;",
        "64",
        "32",
        "divergent barrier.* is at another",
    ),
    "shuffle against a barrier": (
        "out[i] = t < {} ? shuffle_xor(t, 1) : 0; __syncthreads();",
        "32",
        "16",
        r"divergent shuffle.* is at a __syncthreads\(\)",
    ),
    "shuffle from an exited lane": (
        "out[i] = t < {} ? shuffle_xor(t, 16) : 0;",
        "32",
        "16",
        "divergent shuffle.* lane 16, which has exited",
    ),
    "two values for one output": ("out[i] = 0; out[i / 2] = {};", "0", "t", "conflicting writes"),
}

START = "cluster_arrive(); cluster_wait();"
SEND = "*cluster_peer(shared + t, 1 - blockIdx.x) = 1;"
FETCH = "out[i] = *cluster_peer(shared + t, 1 - blockIdx.x);"

# The same, with the two blocks in one cluster.
PLANTED_IN_CLUSTERS = {
    "peer not started": (f"{{}} {SEND} cluster_sync(); out[i] = shared[t];", START, "", "may not have started"),
    "peer exited": (f"shared[t] = 1; cluster_sync(); {FETCH} {{}}", "cluster_sync();", "", "may have exited"),
    "block barrier between blocks": (
        f"shared[t] = 1; cluster_sync(); out[i] = shared[t]; {{}}; {SEND} cluster_sync();",
        "cluster_sync()",
        "__syncthreads()",
        "race: write .* block 0 read|race: read .* block 0 wrote",
    ),
    "relaxed barrier orders nothing": (
        f"shared[t] = 1; {{}} {FETCH} cluster_sync();",
        "cluster_sync();",
        START,
        "race: read .* block 1 wrote",
    ),
    "peer's read hidden by local reads": (
        "shared[t] = 1; cluster_sync(); out[i] = *cluster_peer(shared, 1); {}; shared[t] = 2; cluster_sync();",
        "cluster_sync()",
        "__syncthreads()",
        "race: write .* block 1, which thread .. of block 0 read",
    ),
    "one block skips": ("if (blockIdx.x < {}) cluster_sync(); out[i] = 0;", "2", "1", "divergent barrier"),
    "wait without arrive": ("{} cluster_wait(); out[i] = 0;", "cluster_arrive();", "", "without cluster_arrive"),
    "arrive twice": ("cluster_arrive(); {} cluster_sync(); out[i] = 0;", "cluster_wait();", "", "a second arrival"),
    "no such peer": ("out[i] = 0; cluster_peer(shared, {});", "1", "2", "rank 2 in a cluster of 2"),
    "peer of global memory": ("out[i] = 0; cluster_peer({}, 1);", "shared", "out", "pointer outside"),
}


def run(kernel, output=None, checked=True):
    output = aligned(np.zeros(SIZE, np.float32)) if output is None else output
    emulate(EmulatedKernel(kernel, checked), [aligned(np.arange(SIZE, dtype=np.float32))], [output])
    return output


def planted(body, **options):
    return handwritten("planted", f"// A comment.\n  {body} {BUG}", grid=2, block=64, shared_bytes=256, **options)


def assert_caught(case, **options):
    body, right, wrong, report = case
    run(planted(body.format(right), **options))
    kernel = planted(body.format(wrong), **options)
    with pytest.raises(KernelError, match=report) as caught:
        run(kernel)
    line = kernel.source[: kernel.source.index(BUG)].count("\n") + 1
    assert str(caught.value).startswith("kernel planted: ")
    assert f"\n  at line {line}: " + f"{body.format(wrong)} {BUG}".strip() in str(caught.value)


@pytest.mark.parametrize("options", [{}, OPTIMISED], ids=["plain", "optimised"])
@pytest.mark.parametrize("name", PLANTED)
def test_planted_bug(name, options):
    assert_caught(PLANTED[name], **options)


@pytest.mark.parametrize("name", PLANTED_IN_CLUSTERS)
def test_planted_bug_in_a_cluster(name):
    assert_caught(PLANTED_IN_CLUSTERS[name], cluster=2)


def test_a_race_names_both_lines():
    with pytest.raises(KernelError, match=r"at line \d+: out.*\n  the other thread at line \d+: shared\[t\] = 1;$"):
        run(planted("shared[t] = 1;\n  out[i] = shared[t / 2];"))


def test_an_output_that_nobody_writes_is_reported():
    with pytest.raises(KernelError, match=r"kernel planted: unwritten output: no thread wrote byte 28 of buffer 1"):
        run(planted("if (i != 7) out[i] = 0;"))


def test_outputs_are_poisoned():
    assert np.isnan(run(planted("out[i] += 1;"))).all()


def test_an_output_updated_in_place_is_neither_poisoned_nor_required_to_be_written():
    values = aligned(np.arange(SIZE, dtype=np.float32))
    emulate(EmulatedKernel(planted("if (i < 2) out[5] = 100 + i;"), True), [values], [values])
    assert values[5] in (100, 101)
    np.testing.assert_array_equal(np.delete(values, 5), np.delete(np.arange(SIZE), 5))


def test_an_overrun_into_the_next_buffer_is_still_an_overrun():
    both = aligned(np.zeros(2 * SIZE, np.float32))
    with pytest.raises(KernelError, match=r"out of bounds: 4-byte read at byte 512 of buffer 0"):
        emulate(EmulatedKernel(planted("out[i] = in[i + 1];"), True), [both[:SIZE]], [both[SIZE:]])


def test_only_an_atomic_may_reach_to_the_end_of_the_last_word():
    def last_word(statement):
        memory = aligned(np.full(16, 9, np.uint8))
        run(handwritten("word", f"out[0] = 0; {statement}", block=1, element="unsigned"), memory[:5])
        return memory

    assert last_word("atomicAnd(out + 1, ~0xffu); atomicOr(out + 1, 3u);").tolist() == [0, 0, 0, 0, 3] + [9] * 11
    for statement in ("out[1] = 0;", "out[0] = out[1];", "atomicOr(out + 2, 0u);"):
        with pytest.raises(KernelError, match="out of bounds"):
            last_word(statement)


def test_constant_tables_may_be_read():
    kernel = planted("static const float table[4] = {3, 1, 4, 1}; const float* p = table; out[i] = p[i % 4];")
    np.testing.assert_array_equal(run(kernel), np.tile([3, 1, 4, 1], 32))


@pytest.mark.parametrize("options", [{}, OPTIMISED], ids=["plain", "optimised"])
def test_unchecked_kernels_compute_the_same(options):
    body = f"""
  float sum = expf(in[i] * 0) * in[i];
  for (int step = 1; step < 32; step *= 2) sum += shuffle_xor(sum, step);
  {START}
  *cluster_peer(shared + t, 1 - blockIdx.x) = sum;
  cluster_sync();
  out[i] = shared[63 - t];"""
    expected = np.arange(SIZE).reshape(4, 32).sum(axis=1)[::-1].repeat(32)
    np.testing.assert_array_equal(run(planted(body, cluster=2, **options), checked=False), expected)


@pytest.mark.parametrize(
    ("change", "report"),
    [
        ({"block": (1025, 1, 1)}, "1025 threads per block"),
        ({"grid": (0, 1, 1)}, "0 blocks"),
        ({"cluster": 17}, "17 blocks per cluster"),
        ({"cluster": 4}, "not whole clusters of 4"),
        ({"grid": (1, 2, 1)}, "along y or z"),
    ],
)
def test_launches_that_cannot_run_are_refused(change, report):
    with pytest.raises(KernelError, match=f"kernel planted .*{report}"):
        run(dataclasses.replace(planted("out[i] = 0;"), **change))


@pytest.mark.parametrize(
    "kernel",
    [
        planted("__shared__ float fixed[64]; fixed[t] = 1; out[i] = fixed[t];"),
        planted("float huge[1 << 20]; huge[t] = 1; out[i] = huge[t];"),
        dataclasses.replace(planted("out[i] = 0;"), buffer_count=3),
    ],
    ids=["static shared memory", "a frame larger than the stack", "the wrong buffer count"],
)
def test_what_the_emulator_would_get_wrong_does_not_compile(kernel):
    with pytest.raises(CompileError, match="kernel planted"):
        EmulatedKernel(kernel, True)


def test_kernels_that_differ_in_comments_share_code_and_keep_their_own_lines(monkeypatch):
    first, second = planted("out[i] = in[i + 2];"), planted("// More.\n  // Comments.\n  out[i] = in[i + 2];")
    EmulatedKernel(first, True)
    with monkeypatch.context() as patch:
        patch.setattr(gxx, "compile", lambda *_: pytest.fail("compiled again"))
        EmulatedKernel(second, True)
    with pytest.raises(KernelError, match=f"at line {second.source.count(chr(10)) - 1}: out"):
        run(second)


def test_unloading_bounds_the_mappings_and_unloaded_kernels_still_run(monkeypatch):
    def mapped():
        return {line.split()[5] for line in Path("/proc/self/maps").read_text().splitlines() if "/fusetrace-" in line}

    monkeypatch.setattr(machine, "MAX_LOADED", 1)
    run(planted("out[i] = in[i];"))
    besides_kernels = len(mapped()) - 1  # The runtime, and on a GPU the launcher too.
    assert besides_kernels <= 2
    monkeypatch.setattr(machine, "MAX_LOADED", 3)
    for factor in 2 * list(range(5)):
        np.testing.assert_array_equal(run(planted(f"out[i] = {factor} * in[i];")), factor * np.arange(SIZE))
    assert len(mapped()) == 3 + besides_kernels


@pytest.mark.parametrize("checked", [False, True])
def test_other_sizes_compile_and_load_nothing(checked, monkeypatch):
    kernel = handwritten("planted", "out[i] = (long long)buffers.at[2];", sizes=(1,))
    x, out = aligned(np.zeros(32, np.float32)), aligned(np.zeros(32, np.float32))
    emulate(EmulatedKernel(kernel, checked), [x], [out])
    monkeypatch.setattr(gxx, "compile", lambda *_: pytest.fail("compiled again"))
    monkeypatch.setattr(gxx, "load", lambda *_: pytest.fail("loaded again"))
    emulate(EmulatedKernel(dataclasses.replace(kernel, sizes=(7,)), checked), [x], [out])
    assert out.tolist() == [7] * 32


def test_a_kernel_that_takes_other_sizes_than_its_launch_is_refused():
    with pytest.raises(CompileError, match="other buffers and sizes"):
        EmulatedKernel(dataclasses.replace(planted("out[i] = 0;"), sizes=(1,)), False)


@pytest.mark.parametrize("devices", ["jax.devices()[1:]", "jax.devices()"], ids=["one device", "two devices"])
def test_it_says_once_that_it_is_emulating_and_python_exits_with_launches_in_flight(devices):
    script = f"""
import jax, jax.numpy as jnp
from tests.runtime.handwritten import apply, handwritten
one, two = (handwritten("fill", f"out[i] = {{value}};", grid=1024, block=256) for value in (1, 2))
mesh = jax.sharding.Mesh({devices}, ("devices",))
jax.set_mesh(mesh)
loop = lambda x: jax.lax.fori_loop(0, 20, lambda _, x: apply(one, apply(two, x)), x)
loop = jax.jit(jax.shard_map(loop, mesh=mesh, in_specs=jax.P(), out_specs=jax.P()))
slow = jax.jit(lambda x: jnp.sin(x @ x @ x @ x))
x = jax.device_put(jnp.zeros((512, 512)), jax.NamedSharding(mesh, jax.P()))
loop(slow(slow(x))).block_until_ready()
loop(slow(slow(x)))
"""
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "2",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("emulating") == 1
    assert "Traceback" not in done.stderr
