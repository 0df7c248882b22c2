"""`ft.profile`. Without a GPU, the emulator's launches are logged in place of CUPTI's record."""

import dataclasses
import functools
from html.parser import HTMLParser

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusetrace as ft
from fusetrace import timing
from fusetrace.errors import SetupError
from fusetrace.profiling import measure
from fusetrace.profiling.kernels import occupancy
from fusetrace.profiling.result import XlaWork
from fusetrace.runtime import nvrtc
from fusetrace.runtime.emulator.machine import EmulatedKernel
from fusetrace.timing import Activity
from tests.pipelines import WITH_XLAS_LOOPS

X = np.linspace(-1, 1, 64 * 64, dtype=np.float32).reshape(64, 64)


@pytest.fixture
def no_nvrtc(monkeypatch):
    def missing(source, arch):
        raise SetupError("NVRTC was not found.")

    monkeypatch.setattr(nvrtc, "resources", missing)


@pytest.fixture
def log(monkeypatch, no_nvrtc):
    """What the pretended GPU has done. A kernel takes 1 µs for each kB that it reads."""
    if jax.default_backend() == "gpu":
        pytest.skip("JAX has a real GPU")
    log, run = [], EmulatedKernel.run

    def logged(self, *buffers):
        log.append(Activity(self.kernel.name, self.kernel.bytes_read / 1024))
        run(self, *buffers)

    def recorder(session):
        log.clear()
        session()
        return log

    monkeypatch.setattr(EmulatedKernel, "run", logged)
    monkeypatch.setattr(timing, "FLUSH_BYTES", 4)
    monkeypatch.setattr(timing, "_marker", lambda _: log.append(Activity("marker", 1)))
    monkeypatch.setattr(timing, "_flush", lambda _: log.append(Activity("flush", 40)))
    monkeypatch.setattr(measure, "device_times", functools.partial(timing.device_times, recorder=recorder))
    monkeypatch.setattr(measure, "_gpu_for", lambda leaves, backend: jax.devices()[0])
    monkeypatch.setattr(measure, "target_for", lambda backend: ft.Target(bytes_per_us=4096))
    return log


def test_kernels_that_share_a_name_and_loops_and_libraries_are_told_apart(log):
    def library(x):
        log.extend([Activity("gemm", 3), Activity("MemcpyH2D", 9), Activity("gemm", 2)])
        return x[:16]

    def fn(x):
        x = jax.pure_callback(library, jax.ShapeDtypeStruct((16, 64), x.dtype), jnp.sin(x))
        return jax.lax.scan(lambda x, _: (jnp.sin(x), None), x, length=3)[0]

    result = ft.profile(ft.jit(fn, pipeline=WITH_XLAS_LOOPS), X)
    assert [(k.name, k.numbers, k.launches, k.us) for k in result.kernels] == [
        ("fusetrace_sin", (0,), 1, 16),
        ("fusetrace_sin", (1,), 3, 12),
    ]
    assert [(k.bytes_per_launch, k.floor_us, k.share_of_floor, k.gigabytes_per_second) for k in result.kernels] == [
        (32768, 8, 0.5, 2.048),
        (8192, 6, 0.5, 2.048),
    ]
    assert result.xla_work == result.jax_jit_work == (XlaWork("gemm", 2, 5),)
    assert (result.us, result.jax_jit_us, result.speedup, result.floor_us) == (33, 5, 5 / 33, 5)
    assert result.library_calls == ("pure_callback", "scan")
    assert "The call takes 33.0 µs, 5.0 of them in XLA. Under jax.jit it takes 5.0 µs" in str(result)


def test_options_hold_and_donated_arguments_survive(log):
    class Model:
        @ft.jit(static_argnames=("self", "power"), donate_argnames="x")
        def step(self, x, key, *, power):
            return x**power, key

    x = jnp.asarray(X)
    assert [kernel.us for kernel in ft.profile(Model().step, x, jax.random.key(0), power=3).kernels] == [16]
    np.testing.assert_array_equal(x, X)


def test_a_baseline_that_runs_our_kernels_says_so(log):
    inner = ft.jit(jnp.sin)
    assert "not XLA's alone" in str(ft.profile(lambda x: inner(x)[None], X))


def test_a_broken_profiler_leaves_the_rest(log, monkeypatch):
    monkeypatch.setattr(measure, "device_times", functools.partial(timing.device_times, recorder=lambda run: []))
    result = ft.profile(jnp.sin, X)
    assert result.us is None and len(result.kernels) == 1 and "CUPTI may be missing" in result.notes[0]


@pytest.mark.nvrtc
def test_without_times_it_has_all_else():
    spec = jax.ShapeDtypeStruct((4096, 4096), jnp.bfloat16)
    layers = ft.jit(lambda x, w: jnp.tanh(jnp.tanh(x @ w) @ w), target="sm_90", matmul="xla")
    result = ft.profile(layers, spec, spec)
    (kernel,) = result.kernels
    assert (kernel.numbers, kernel.launches, kernel.bytes_per_launch, kernel.spill_bytes) == (
        (0, 1),
        2,
        4 * spec.size,
        0,
    )
    assert 8 <= kernel.registers <= 64 and 0.5 <= kernel.occupancy <= 1
    assert kernel.us is kernel.share_of_floor is result.us is result.speedup is None
    assert result.floor_us == pytest.approx(6 * spec.size / 3.04e6)
    assert "Nothing was timed" in str(result) and "Library calls, which XLA runs: 2 x dot_general." in str(result)
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.us = 1


def test_without_nvrtc_it_says_so_and_names_stay_text(no_nvrtc):
    def fn(x):
        return x.astype(jnp.float4_e2m1fn)

    fn.__name__ = name = "<script>alert(1)</script>\n"
    result = ft.profile(fn, jax.ShapeDtypeStruct((1 << 20,), jnp.float32))
    assert result.kernels[0].registers is None and "NVRTC was not found" in result.notes[1]
    assert result.floor_us == pytest.approx(result.kernels[0].floor_us)
    result = dataclasses.replace(result, xla_work=(XlaWork(name, 1, 1),) * 30)
    tags, parser = set(), HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.add(tag)
    parser.feed(result._repr_html_())
    assert "table" in tags and "script" not in tags
    assert str(result).startswith("<script>alert(1)</script>\\n on") and "and 5 quicker" in str(result)


@pytest.mark.parametrize(
    ("threads", "registers", "shared_bytes", "warps"),
    [(256, 32, 0, 64), (256, 33, 0, 48), (96, 168, 0, 12), (32, 16, 0, 32), (128, 16, 57 * 1024, 12)],
)
def test_occupancy(threads, registers, shared_bytes, warps):
    kernel = ft.Kernel("k", "", (1, 1, 1), (threads, 1, 1), 1, shared_bytes=shared_bytes)
    assert occupancy(kernel, registers, ft.Target()) == warps / 64


@pytest.mark.gpu
def test_on_the_gpu():
    x, w = jnp.ones((16384, 2048), jnp.bfloat16), jnp.ones((2048, 2048), jnp.bfloat16)
    result = ft.profile(ft.jit(lambda x, w: jax.nn.softmax(x @ w), donate_argnums=0), x, w)
    (kernel,) = result.kernels
    assert kernel.launches == 1 and 0.3 < kernel.share_of_floor < 2 and kernel.registers and not result.notes
    assert result.xla_work and result.jax_jit_work and not x.is_deleted()
    assert result.us == pytest.approx(kernel.us + sum(work.us for work in result.xla_work))
