"""Who runs a matrix product, what it is fused with, and whether its kernel compiles well."""

import functools
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax import ShapeDtypeStruct as Spec
from jax import lax

import fusetrace as ft
from benchmarks.targets import MATMUL_TIMES
from benchmarks.whole_programs.contractions import PROGRAMS
from fusetrace.ir.plan import Launch
from fusetrace.passes.planner import Planner
from fusetrace.runtime import nvrtc
from fusetrace.runtime.source import without_comment_lines
from fusetrace.timing import Timing
from fusetrace.tuning import autotuner, products
from tests.passes.matmul_cases import bf16, f32, wide

LAYER = Spec((4096, 1024), bf16), Spec((1024, 2048), bf16), Spec((2048,), bf16)


def layer(x, w, b):
    return jax.nn.gelu(x @ w + b)


def lowered(fn, *specs, target="sm_90", **options):
    return ft.jit(functools.partial(fn), **options).lower(*specs, target=target)


@functools.cache
def at_full_size(name):
    made = []

    def build():
        fn, arguments = PROGRAMS[name]()
        made.append(fn)
        return arguments

    specs = jax.eval_shape(build)
    return made[0], *specs


@pytest.mark.parametrize(
    ("fn", "specs", "matmul", "is_ours", "reason"),
    [
        (layer, LAYER, "auto", True, r"on tensor cores: ours would take about \d+ us, and XLA's \d+"),
        (layer, LAYER, "xla", False, 'the function has matmul="xla"'),
        (jnp.matmul, LAYER[:2], "auto", False, "there is nothing around it that its kernel could do too"),
        (jnp.matmul, LAYER[:2], "fusetrace", True, 'the function has matmul="fusetrace"'),
        (lambda x: jnp.tanh(x @ x), [Spec((128, 128), bf16)], "auto", False, "too small"),
        (
            lambda x: jnp.matmul(x, x, precision="highest") + 1,
            [Spec((2048, 2048), f32)],
            "auto",
            False,
            "at this precision",
        ),
        (lambda x: x @ x + 1, [Spec((2048, 2048), jnp.int32)], "auto", False, "do not multiply int32 by int32"),
    ],
)
def test_explain_says_who_runs_a_product_and_why(fn, specs, matmul, is_ours, reason):
    low = lowered(fn, *specs, matmul=matmul)
    assert ("dot_general" not in low.library_calls) == is_ours
    assert re.search(reason, low.explain())


def test_the_option_is_checked():
    with pytest.raises(ValueError, match="matmul must be one of 'auto', 'fusetrace', 'xla', not 'cublas'"):
        ft.jit(layer, matmul="cublas")


def test_float32_keeps_its_bits_wherever_the_program_asks_for_them():
    x = np.full((96, 96), 1 + 2**-20, f32)
    with jax.default_matmul_precision("highest"):
        assert ft.jit(lambda x: x @ np.eye(96, dtype=f32), matmul="fusetrace")(x)[0, 0] == x[0, 0]
    assert ft.jit(lambda x: x @ np.eye(96, dtype=f32), matmul="fusetrace")(x)[0, 0] == 1
    algorithm = functools.partial(jnp.matmul, precision=lax.DotAlgorithmPreset.F32_F32_F32)
    assert "dot_general" in lowered(algorithm, x, x, matmul="fusetrace").library_calls


@pytest.mark.parametrize(("precision", "instruction"), [("default", ".e4m3.e4m3"), ("highest", ".bf16.bf16")])
def test_fp8_is_summed_in_full_at_the_highest_precision(precision, instruction):
    x = Spec((512, 512), jnp.float8_e4m3fn)
    low = lowered(lambda x: jnp.matmul(x, x.T, precision=precision, preferred_element_type=f32), x, matmul="fusetrace")
    assert any(instruction in line for line in low.kernels[-1].source.splitlines() if "wgmma.mma_async" in line)


def test_many_numbers_of_rows_share_a_kernel_or_two():
    sources = {
        without_comment_lines(kernel.source)
        for rows in range(8192, 65536, 4099)
        for kernel in lowered(layer, Spec((rows, 1024), bf16), *LAYER[1:]).kernels
    }
    assert len(sources) <= 2


@pytest.mark.parametrize("reduce", [lambda z: jax.nn.logsumexp(z, 1), lambda z: (z.mean(0), (z * z).mean(0))])
def test_a_product_that_is_only_reduced_is_never_stored(reduce):
    low = lowered(lambda x, w: reduce((x @ w).astype(f32)), Spec((8192, 512), bf16), Spec((512, 32768), bf16))
    assert not low.library_calls and sum(kernel.bytes_written for kernel in low.kernels) < 8192 * 32768 / 10


@pytest.mark.nvrtc
@pytest.mark.parametrize(
    "epilogue",
    [lambda z, r: (z * r).T, lambda z, r: z + r.T, lambda z, r: (jax.nn.logsumexp(z, 0), jax.nn.logsumexp(z, 1))],
)
def test_an_epilogue_along_both_axes_does_not_spill(epilogue):
    specs = Spec((32768, 512), bf16), Spec((32768, 32768), bf16)
    kernel, *_ = lowered(lambda x, r: epilogue(wide(x, x.T), r), *specs).kernels
    assert "matmul" in kernel.name and not nvrtc.resources(kernel.source, "sm_90")[kernel.name].spill_store_bytes


def test_the_gradient_of_the_logits_overwrites_them():
    steps = lowered(*at_full_size("linear_cross_entropy_train")).stages["emit"].steps
    large = [step for step in steps if isinstance(step, Launch) and step.kernel.bytes_written > 4e9]
    assert [bool(step.aliases) for step in large] == [False, True]


def test_views_that_nothing_reads_any_more_do_not_outlive_their_product():
    attention = linen.MultiHeadDotProductAttention(10, dtype=bf16)
    specs = Spec((16, 1024, 640), bf16), Spec((16, 77, 640), bf16)
    gradient = jax.grad(lambda *args: jnp.square(attention.apply(*args).astype(f32)).sum(), (0, 1))
    target = ft.Target(l2_bytes=60 << 20, bytes_per_us=4.37e6)
    low = lowered(gradient, jax.eval_shape(attention.init, jax.random.key(0), *specs), *specs, target=target)
    assert any("matmul" in kernel.name for kernel in low.kernels)


def test_few_tiles_split_the_sum_without_atomics():
    low = lowered(lambda x, y: x.T @ y, Spec((65536, 128), bf16), Spec((65536, 256), bf16), matmul="fusetrace")
    product, _ = low.kernels
    assert product.grid[0] > 100 and "atomic" not in product.source.split("DEVICE void section0")[1]


@pytest.mark.parametrize("winner", ["xla", "fusetrace"])
def test_autotuning_times_both_sides_and_remembers(winner, tmp_path, monkeypatch):
    timed = []

    def timer(calls, repeats):
        timed.append({side: jax.block_until_ready(call()) for side, call in calls.items()})
        return {side: Timing(1 if side == winner else 2, ()) for side in calls}

    monkeypatch.setattr(products, "timer_for", lambda backend, target: timer)
    monkeypatch.setattr(autotuner.Autotuner, "__call__", lambda self, program, target: program)
    path, specs = tmp_path / "tuning.json", (Spec((512, 256), bf16), Spec((256, 512), bf16), Spec((512,), bf16))
    for _ in range(2):
        low = ft.jit(functools.partial(layer), autotune=path).lower(*specs)
        assert ("dot_general" in low.library_calls) == (winner == "xla")
        assert "autotuning has timed both" in low.explain()
    assert [set(each) for each in timed] == [{"xla", "fusetrace"}]
    assert [entry["matmul"] for entry in json.loads(path.read_text())["entries"]] == [winner]


@pytest.mark.nvrtc
@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_90", "sm_100", "sm_120"])
def test_the_benchmarks_kernels_neither_spill_nor_serialise(arch):
    matmul = "auto" if arch == "sm_90" else "fusetrace"
    lowerings = [lowered(*at_full_size(name), target=arch, matmul=matmul) for name in MATMUL_TIMES]
    kernels = {kernel.source: kernel for low in lowerings for kernel in low.kernels if "matmul" in kernel.name}
    assert len(kernels) >= 5
    assert all(("wgmma.mma_async" in source) == (arch == "sm_90") for source in kernels)
    faults = {}
    for kernel in kernels.values():
        used = nvrtc.resources(kernel.source, arch)[kernel.name]
        faults |= {kernel.name: used} if used.spill_store_bytes or used.remarks else {}
    assert not faults


def test_a_scan_in_an_epilogue_fits_in_shared_memory():
    def fn(x, w):
        totals = jnp.einsum("mik,kn->min", x, w, preferred_element_type=jnp.float32).cumsum(0)
        return totals * totals.sum((0, 2), keepdims=True)

    target = ft.Target(shared_bytes_per_block=101376, l2_bytes=65536, bytes_per_us=300.0, warpgroup_products=False)
    specs = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in [(32, 3, 1504), (1504, 32)])
    kernels = ft.jit(fn, matmul="fusetrace").lower(*specs, target=target).kernels
    assert max(kernel.shared_bytes for kernel in kernels) <= target.shared_bytes_per_block


@pytest.mark.parametrize(("shape", "is_a_sum"), [((4096, 4096), False), ((768, 3072), True)])
def test_a_row_times_a_large_matrix_is_no_plain_sum(shape, is_a_sum):
    row, matrix = (jax.ShapeDtypeStruct(each, jnp.bfloat16) for each in [(1, shape[0]), shape])
    kernels = ft.jit(jnp.matmul).lower(row, matrix, target="sm_90").kernels
    assert any("reduce_add" in kernel.name for kernel in kernels) == is_a_sum


@pytest.mark.parametrize("name", ["gelu_mlp", "pointwise_conv_batch_norm", "nearest_centroid", "split_sum"])
def test_no_kernel_beats_the_time_by_which_proposals_are_skipped(name):
    split_sum = lambda x, y: x.T @ y, Spec((65536, 128), bf16), Spec((65536, 256), bf16)
    low = lowered(*(at_full_size(name) if name in PROGRAMS else split_sum), matmul="fusetrace")
    planner = Planner(low.target)
    for segment in low.stages["segment"].segments():
        estimate = planner.plan(segment.work).microseconds
        assert estimate / 10 < planner.least_time(segment.work) <= estimate
