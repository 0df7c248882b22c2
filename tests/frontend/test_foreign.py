"""PyTorch's and CuPy's arrays as arguments. A stand-in for CuPy runs everywhere, and each library where it can."""

import contextlib
import functools
import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusetrace as ft
from fusetrace.frontend.interop import devices, foreign
from fusetrace.frontend.interop.libraries import library_of
from fusetrace.runtime.emulator.machine import EmulatedKernel
from tests.frontend import standin_cupy
from tests.frontend.other_libraries import CuPy, StandIn, Torch, call_with
from tests.programs import field_cases, founding_cases
from tests.runtime.handwritten import aligned

jit = functools.partial(ft.jit, fallback="error")
STAND_IN = StandIn()
ON_GPU = [
    pytest.param(CuPy, id="cupy", marks=pytest.mark.gpu),
    pytest.param(functools.partial(Torch, "cuda"), id="torch-cuda", marks=pytest.mark.gpu),
]
TORCH_ON_CPU = pytest.param(functools.partial(Torch, "cpu"), id="torch-cpu")

BASE = aligned(np.arange(4 * 6 * 8, dtype=np.float32)).reshape(4, 6, 8)
MATRIX = BASE[0]


def unaligned(values, by, pitch=None):
    """The values, `by` bytes past a boundary and `pitch` bytes apart."""
    pitch = pitch or values.itemsize
    view = np.ndarray(len(values), values.dtype, aligned(np.zeros(by + pitch * len(values), np.uint8)), by, (pitch,))
    view[...] = values
    return view


VIEWS = {
    "row-major": BASE,
    "permuted": BASE.transpose(2, 0, 1),
    "sliced": BASE[1:, ::2, 3:7],
    "offset": BASE.ravel()[3:99],
    "negative": BASE[::-1, :, -2::-2],
    "broadcast": np.broadcast_to(BASE[2, :, 1:2], (3, 6, 5)),
    "one element": BASE[1, 1, 1, ...],
    "empty": BASE[:, :0],
    "between elements": unaligned(BASE[0, 1], 3),
    "odd pitch": unaligned(BASE[0, 1], 4, 6),
}


@pytest.fixture(params=[pytest.param(StandIn, id="stand-in"), TORCH_ON_CPU, *ON_GPU])
def library(request):
    return request.param()


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@contextlib.contextmanager
def route(name):
    """Fails unless the calls inside go that way."""
    with mock.patch.object(foreign, "Exchange", wraps=foreign.Exchange) as exchange:
        yield
    assert exchange.called == (name == "xla")


def assert_same(results, expected):
    assert jax.tree.structure(results) == jax.tree.structure(expected)
    for got, wanted in zip(jax.tree.leaves(results), map(np.asarray, jax.tree.leaves(expected)), strict=True):
        assert (got.dtype, got.shape, got.tobytes()) == (wanted.dtype, wanted.shape, wanted.tobytes())


def assert_like_jax(library, fn, *args, way="direct", options=None, **kwargs):
    with route(way):
        results = call_with(library, jit(fn, **options or {}), *args, **kwargs)
    with jax.default_device(jax.devices("cpu")[0]):
        assert_same(results, jax.jit(fn, **options or {})(*args, **kwargs))


def through_xla(fn):
    return lambda *args: jax.lax.optimization_barrier(fn(*args))


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_any_layout_on_either_route(library, view):
    assert_like_jax(library, lambda x: x + 1, view)
    assert_like_jax(library, through_xla(lambda x: x + 1), view, way="xla")


@pytest.mark.parametrize("wrap", [lambda fn: fn, through_xla], ids=["direct", "xla"])
def test_one_launch_reads_the_callers_memory_and_writes_the_result(wrap):
    x = STAND_IN.rebuild(VIEWS["sliced"])
    with mock.patch.object(EmulatedKernel, "run", autospec=True, side_effect=EmulatedKernel.run) as run:
        y = jit(wrap(lambda x: x + 1))(x)
    ((_, [(start, size)], [(written, _)]),) = [call.args for call in run.call_args_list]
    assert (start, written) == (x.data.ptr - 12, y.data.ptr) and size < BASE.nbytes


def test_the_transposed_add_is_one_launch(library, rng):
    fn, (a, b) = founding_cases.transposed_broadcast_add(rng)
    a, b = (a, b) if getattr(library, "device", None) == "cuda" else (a[:1, :2, :2], b[:2])
    assert len(jit(fn).lower(library.rebuild(a), library.rebuild(b)).kernels) == 1
    with route("direct"):
        assert_same(call_with(library, jit(fn), a, b), a + b)


CHANNELS_LAST = BASE.transpose(0, 2, 1)
ORDERS = {
    "elementwise": (lambda x, y: jnp.where(x > 9, x * 2, 0).astype(jnp.int16), (0, 2, 1)),
    "with broadcasts": (lambda x, y: x + y[0] + x.max(1, keepdims=True), (0, 2, 1)),
    "beside a library call": (lambda x, y: x + (y[0] @ y[0].T)[0, 0], (0, 2, 1)),
    "operands that disagree": (lambda x, y: x + y, (0, 1, 2)),
    "not elementwise": (lambda x, y: x.cumsum(1), (0, 1, 2)),
    "transposed by the function": (lambda x, y: x.mT + 1, (0, 1, 2)),
}


def memory_order(array):
    return tuple(np.argsort([-stride for stride in library_of(type(array)).place(array).byte_strides]))


@pytest.fixture
def permuting_stand_in(monkeypatch):
    """The stand-in orders its results as PyTorch does, so that this is tested without PyTorch too."""

    def permute(array, axes):
        return standin_cupy.view_of(array.numpy.transpose(axes))

    monkeypatch.setattr(library_of(StandIn.array_type), "permute", permute)


@pytest.mark.parametrize(("fn", "order"), ORDERS.values(), ids=ORDERS)
def test_results_lie_in_the_order_that_pytorch_gives_them(library, fn, order, permuting_stand_in):
    both, args = jit(lambda x, y: (y.sum(), fn(x, y))), (CHANNELS_LAST, np.ones(CHANNELS_LAST.shape, np.float32))
    _, result = both(*map(library.rebuild, args))
    assert memory_order(result) == ((0, 1, 2) if isinstance(library, CuPy) else order)
    assert_same(library.to_numpy(result), jax.jit(fn)(*args))


@pytest.mark.parametrize("axes", [(1, 2, 3, 0), (0, 3, 1, 2), (3, 2, 1, 0)])
def test_a_permuted_tensor_needs_no_transposition(torch, axes):
    x, f = torch.randn(3, 10, 16, 64)[:, ::2].permute(axes), jit(lambda x: x * 2)
    assert f(x).stride() == (x * 2).stride() and torch.equal(f(x), x * 2) and f.eval_shape(x).shape == x.shape
    assert f.lower(x).stages["trace"].nodes[-1].shape == (3, 5, 16, 64)


@pytest.mark.parametrize("shape", [(1, 3, 2, 4), (2, 3, 1, 4), (2, 3, 4, 1)])
def test_channels_stay_last_with_an_axis_of_extent_1(torch, shape):
    x = torch.randn([shape[axis] for axis in (0, 2, 3, 1)]).permute(0, 3, 1, 2)
    y = jit(jnp.add)(x, torch.ones(shape[1:])).detach_()
    assert y.stride() == x.stride() and torch.equal(y, x + 1)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.int4])
def test_the_function_is_traced_once_however_its_results_are_stored(permuting_stand_in, dtype):
    steps = iter(range(1, 9))
    f = jit(lambda x, static, *, y: (x * y + next(steps) + MATRIX[0, :6]).astype(dtype), static_argnums=1)
    x = np.zeros_like(MATRIX.T)
    assert_same(call_with(STAND_IN, f, x, "text", y=2.0), (x + 1 + MATRIX[0, :6]).astype(dtype))
    assert "`x" in f.lower(STAND_IN.rebuild(x), "text", y=2.0).explain() and next(steps) == 2


@pytest.mark.parametrize("name", field_cases.CASES)
@pytest.mark.parametrize("make_library", [ON_GPU[0]])
def test_field_case_as_cupy_views(make_library, name, rng):
    fn, args = field_cases.CASES[name](rng)
    results = call_with(make_library(), jit(fn), *args)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(fn)(*args)
    for got, wanted in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        rtol = {"float32": 1e-4, "bfloat16": 2e-2, "float16": 2e-2}.get(wanted.dtype.name, 0)
        np.testing.assert_allclose(got.astype(float), np.asarray(wanted).astype(float), rtol=rtol)


@pytest.mark.parametrize("way", ["direct", "xla"])
def test_pytrees_scalars_static_arguments_and_constants(library, way):
    table, weights, key = np.arange(8.0), jnp.arange(6.0)[:, None], jax.random.key(0)
    codes = np.arange(-3, 4).astype(jnp.int4)
    inner = jax.jit(lambda x: x + np.arange(8, dtype=np.float32) ** 2)

    def fn(tree, power, *, z, flag, a, unused):
        x = tree["x"][0] ** power * tree["scale"] + table * weights
        results = {"x": jnp.where(flag, inner(x), z), "a": (a + z, None), "bits": jax.random.bits(key, (3,))}
        results |= {"codes": jnp.asarray(codes).astype(jnp.int8), "one": 1}
        return jax.lax.optimization_barrier(results) if way == "xla" else results

    tree = {"x": [MATRIX[::-1] if isinstance(library, StandIn) else MATRIX], "scale": 2.0}
    keywords = {"z": np.float16(3), "flag": True, "a": MATRIX.T, "unused": BASE}
    assert_like_jax(library, fn, tree, 2, way=way, options={"static_argnums": 1}, **keywords)


def test_what_is_traced_again():
    traces = []
    f = jit(lambda x, scale, shift: traces.append(1) or x * scale + shift, static_argnames="shift")

    def traced(*args, **kwargs):
        traces.clear()
        np.testing.assert_array_equal(call_with(STAND_IN, f, *args, **kwargs), args[0] * args[1] + kwargs["shift"])
        return bool(traces)

    row = BASE.ravel()
    assert [traced(row[:8], 2.0, shift=1), traced(row[4:12], 3.5, shift=1)] == [True, False]
    assert traced(row[1:9], 2.0, shift=1) and traced(row[:16:2], 2.0, shift=1) and traced(row[:8], 2, shift=1)
    assert traced(row[:8], 2.0, shift=2) and traced(row[:8], 2.0, shift=1.0)
    with jax.enable_x64(True):
        assert traced(row[:8], 2.0, shift=1)
    assert not traced(row[:8], 2.0, shift=1)
    f.clear_cache()
    assert traced(row[:8], 2.0, shift=1)


@pytest.mark.parametrize("way", ["direct", "xla"])
def test_results_share_no_memory_and_arguments_are_not_changed(way):
    def fn(x, where):
        y = x * 2
        results = x, y, y, x.at[where].add(1), y.at[where].set(0).at[where + 1].add(5), jnp.float32(7), BASE[1]
        return (*results, jax.lax.optimization_barrier(-x)) if way == "xla" else results

    f, x, where = jit(fn, donate_argnums=0), STAND_IN.rebuild(MATRIX), np.array([1, 3], np.int32)
    for _ in range(2):
        with route(way):
            results = f(x, STAND_IN.rebuild(where))
        for result, expected in zip(results, fn(jnp.asarray(MATRIX), where), strict=True):
            assert_same(result.get(), expected)
            result.numpy[...] = -1
        assert_same(x.get(), MATRIX)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "bfloat16", "float8_e4m3fn", "float4_e2m1fn", "int4"])
def test_dtypes(library, dtype):
    x = (np.arange(15) % 7 - 2).astype(dtype).reshape(3, 5).T
    assert_like_jax(library, lambda x: (x.T[::-1], x.astype(jnp.float32)), x)
    assert_like_jax(library, through_xla(lambda x: x.T[::-1]), x, way="xla")


@pytest.mark.parametrize("x64", [False, True])
def test_64_bit_arrays_are_narrowed_as_numpys_are(library, x64):
    table, where = np.arange(24).reshape(6, 4) / 7, np.array([5, 0, 2, -1])
    with jax.enable_x64(x64):
        assert_like_jax(library, lambda table, where, n: (table[where], n + 1), table, where, 2**40 if x64 else 5)
        assert_like_jax(library, through_xla(lambda x, n: (x.T, n)), table, where + 2**32, way="xla")


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
@pytest.mark.parametrize("part", [np.s_[:], np.s_[1::2]], ids=["whole", "strided"])
def test_complex_numbers(library, dtype, part):
    x = (np.arange(6) + 1j * np.arange(6, 12)).astype(dtype)[part]
    scale = jnp.asarray(x[::-1].astype(np.complex64))
    for fn in (jnp.conj, jnp.imag, lambda z: z, lambda z: z * scale, lambda z: jnp.sort(z * 1j)):
        assert_same(call_with(library, ft.jit(fn, fallback="error"), x), np.asarray(fn(jnp.asarray(x))))
    assert_same(call_with(library, ft.jit(jnp.multiply, fallback="error"), x, 2j), (x * 2j).astype(np.complex64))


def test_library_calls_and_loops(library):
    def fn(x, w):
        return jax.lax.fori_loop(0, 3, lambda _, y: jnp.sort(y)[::-1] + 1, jnp.maximum(x % 5 @ (w % 3), 2))

    assert_like_jax(library, fn, BASE[1, :, 1:7], MATRIX[:5, :6].T)
    assert_like_jax(library, through_xla(fn), BASE[1, :, 1:7], MATRIX[:5, :6].T, way="xla")


@pytest.mark.parametrize("columns", [slice(0, 96), slice(8, 104), slice(3, 99)], ids=["first", "aligned", "misaligned"])
def test_a_matrix_product_reads_each_calls_own_view(library, columns, rng):
    layer = jit(lambda x, w: jnp.maximum(x @ w, 0), matmul="fusetrace")
    for _ in range(2):
        x, w = (aligned(rng.integers(-2, 3, (rows, 112)).astype(np.float16))[:, columns] for rows in (200, 96))
        result = layer(library.rebuild(x), library.rebuild(w))
        np.testing.assert_array_equal(library.to_numpy(result), np.maximum(x @ w, 0))


def test_a_function_with_effects_and_no_results(library):
    seen = []
    assert call_with(library, jit(lambda x: jax.debug.callback(seen.append, x + 1)), MATRIX.T) is None
    np.testing.assert_array_equal(seen, [MATRIX.T + 1])


def test_a_failure_of_the_compiler_obeys_the_fallback_option():
    with mock.patch("fusetrace.frontend.compilation.compiler.run_passes", side_effect=ZeroDivisionError("planted")):
        with pytest.raises(ft.CompileError, match="planted"):
            call_with(STAND_IN, jit(lambda x: x + 1), MATRIX.T)
        with pytest.warns(RuntimeWarning, match="planted"):
            assert_same(call_with(STAND_IN, ft.jit(lambda x: x + 1), MATRIX.T), MATRIX.T + 1)


def test_lower_and_eval_shape_take_them():
    f, x = jit(lambda x: x.sum(0)), STAND_IN.rebuild(VIEWS["sliced"])
    assert f.eval_shape(x).shape == (3, 4) and len(f.lower(x).kernels) == 1


@pytest.mark.parametrize(
    ("other", "error", "words"),
    [
        (MATRIX, TypeError, r"args\[0\] is a CuPy array and kwargs\['y'\]\[0\] is a numpy.ndarray"),
        (lambda: jnp.ones(8), TypeError, "is a JAX array"),
        ("text", TypeError, "is a builtins.str.*static"),
        (standin_cupy.view_of(np.zeros(8, "M8[s]")), TypeError, "unsupported dtype datetime64"),
        (2**40, OverflowError, "1099511627776"),
    ],
)
def test_a_bad_argument_is_named(other, error, words):
    with pytest.raises(error, match=words):
        jit(lambda x, y: x + y[0])(STAND_IN.rebuild(MATRIX), y=[other() if callable(other) else other])


def test_arrays_on_two_devices_are_refused():
    x, y = STAND_IN.rebuild(MATRIX), STAND_IN.rebuild(MATRIX)
    y.data.device_id = 1
    with pytest.raises(ValueError, match=r"args\[0\] is on the CPU and args\[1\] is on GPU 1"):
        jit(jnp.add)(x, y)


def test_other_refusals():
    x = STAND_IN.rebuild(MATRIX)
    with pytest.raises(TypeError, match=r"result 1 has the dtype key<fry>, which a CuPy array cannot hold"):
        jit(lambda x: (x, jax.random.key(0)))(x)
    with pytest.raises(ft.SetupError, match='backend="cuda" cannot run on CuPy arrays that are on the CPU'):
        jit(jnp.negative, backend="cuda")(x)
    with pytest.raises(ValueError, match="`out_shardings`"):
        jit(jnp.negative, out_shardings=jnp.ones(1).sharding)(x)
    with pytest.raises(ValueError, match="static arguments must be hashable"):
        jit(jnp.sum, static_argnums=1)(x, [0])
    with pytest.raises(TypeError, match="close over a value that JAX is tracing"):
        jax.grad(lambda scale: jit(lambda x: x * scale)(x))(1.0)


def freed(tensor, keeping=0):
    tensor.untyped_storage().resize_(keeping)
    return tensor


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda torch: freed(torch.ones(4)), "past the end of its storage"),
        (lambda torch: freed(torch.ones(12)[8:]), "past the end of its storage"),
        (lambda torch: freed(torch.ones(4), keeping=8), "past the end of its storage"),
        (lambda torch: torch.ones(4, dtype=torch.complex64).conj(), "conjugate bit.*resolve_conj"),
        (lambda torch: torch._neg_view(torch.ones(4)), "negative bit.*resolve_neg"),
        (lambda torch: torch.ones(4).to_sparse(), "is torch.sparse_coo"),
        (lambda torch: torch.nested.nested_tensor([torch.ones(4)], layout=torch.jagged), "is nested"),
        (lambda torch: torch.ones(4, device="meta"), "on the device meta"),
        (lambda torch: torch._efficientzerotensor(4), "no memory of its own"),
        (lambda torch: torch.empty(4, dtype=torch.bits8), "unsupported dtype torch.bits8"),
        (lambda torch: STAND_IN.rebuild(MATRIX), "PyTorch array and args.1. is a cupy.ndarray"),
    ],
)
def test_a_tensor_that_cannot_be_read_is_refused_even_by_a_warm_function(torch, make, words):
    f = jit(lambda x, y: x + y)
    f(torch.ones(4), torch.ones(4))
    with pytest.raises((TypeError, ValueError), match=words):
        f(torch.ones(4), make(torch))


def test_a_tangent_is_refused_and_not_dropped(torch):
    f, x = jit(lambda x: x * 2), torch.ones(4)
    with torch.autograd.forward_ad.dual_level():
        assert f(x).tolist() == [2] * 4
        with pytest.raises(ValueError, match=r"args\[0\] has a forward-mode tangent"):
            f(torch.autograd.forward_ad.make_dual(x, x))


@pytest.mark.parametrize(("fn", "way"), [(lambda x: x * 2, "direct"), (through_xla(jnp.negative), "xla")])
def test_disable_jit_changes_nothing(fn, way):
    with jax.disable_jit():
        assert_like_jax(STAND_IN, fn, MATRIX.T, way=way)


def test_temporaries_are_released_as_the_plan_goes_and_running_out_names_the_kernel(monkeypatch):
    def fn(x):
        for _ in range(6):
            x = jnp.cumsum(x, 0).T.at[x[0].astype(int) % 8].add(1) % 5
        return x

    f, x = jit(fn), STAND_IN.rebuild(BASE.reshape(-1, 8)[:8])
    assert len(f.lower(x).kernels) > 6
    gc.collect()
    monkeypatch.setattr(standin_cupy.state, "free_bytes", 4 * x.numpy.nbytes)
    assert_same(f(x).get(), fn(jnp.asarray(x.get())))
    assert standin_cupy.state.free_bytes == 4 * x.numpy.nbytes
    standin_cupy.state.free_bytes = 100
    with pytest.raises(ft.KernelError, match=r"kernel fusetrace_\w+: out of memory.*allocating \d+ bytes"):
        f(x)


@pytest.mark.parametrize("wrap", [lambda fn: fn, through_xla], ids=["direct", "xla"])
def test_nothing_keeps_the_arguments_or_a_dropped_function(wrap):
    f, x = jit(wrap(lambda x: x + BASE[2])), STAND_IN.rebuild(MATRIX)
    f(x)
    watched = [weakref.ref(each) for each in (x, f, f._foreign)]
    del f, x
    jnp.zeros(1).block_until_ready()
    gc.collect()
    assert [each() for each in watched] == [None] * 3


@pytest.mark.parametrize("wrap", [lambda fn: fn, through_xla], ids=["direct", "xla"])
def test_memory_levels_off_over_many_calls(wrap):
    f, arrays = jit(wrap(lambda x, n: x + n)), [STAND_IN.rebuild(MATRIX[:rows]) for rows in (3, 4)]

    def objects_after(calls):
        for n in range(calls):
            f(arrays[n % 2], n)
        gc.collect()
        return len(gc.get_objects())

    warm = objects_after(100)
    assert objects_after(1000) - warm < 100


def test_a_seed_makes_random_numbers():
    assert_like_jax(STAND_IN, lambda x, seed: x * jax.random.bernoulli(jax.random.key(seed), 0.5, x.shape), MATRIX, 7)


def test_shapes_share_their_constants():
    f = jit(lambda x: x + BASE[3, 3])
    with mock.patch.object(devices.Host, "upload", autospec=True, side_effect=devices.Host.upload) as upload:
        for x in (MATRIX, MATRIX[:2]):
            assert_same(call_with(STAND_IN, f, x), x + BASE[3, 3])
    assert upload.call_count == 1


def test_eight_threads_trace_once_and_get_their_own_answers(library):
    traces = []
    direct, in_xla = jit(lambda x, n: traces.append(1) or (x * n).sum(0)), jit(through_xla(jnp.multiply))

    def work(n):
        for _ in range(10):
            assert_same(call_with(library, direct, MATRIX.T, n), (MATRIX.T * n).sum(0))
            assert_same(call_with(library, in_xla, MATRIX, n), MATRIX * n)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(1, 9)))
    assert len(traces) == 1


def test_neither_library_is_imported():
    script = "import sys, fusetrace; fusetrace.jit(abs).lower(1.0); print({'torch', 'cupy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


@pytest.mark.gpu
@pytest.mark.parametrize("fn", [lambda x: x + 1, through_xla(lambda x: x + 1)], ids=["direct", "xla"])
def test_work_is_ordered_on_a_side_stream_of_torch(torch, fn):
    f, x = jit(fn), torch.zeros(64, 4096, device="cuda")
    f(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        totals = []
        for value in range(1, 9):
            torch.cuda._sleep(20_000_000)
            x.fill_(value)
            y = f(x)
            x.fill_(-100)
            torch.cuda._sleep(20_000_000)
            totals.append(y.mean())
            del y
            jnp.full(x.shape, -7.0).block_until_ready()  # This takes the result's memory, if XLA has it back.
        assert [total.item() for total in totals] == list(range(2, 10))


@pytest.mark.gpu
@pytest.mark.parametrize("fn", [lambda x: x + 1, through_xla(lambda x: x + 1)], ids=["direct", "xla"])
def test_work_is_ordered_on_a_side_stream_of_cupy(fn):
    cupy = pytest.importorskip("cupy")
    f = jit(fn)
    with cupy.cuda.Stream(non_blocking=True):
        x, slow, totals = cupy.zeros((64, 4096), np.float32), cupy.zeros(1 << 28, np.float32), []
        for value in range(1, 9):
            for _ in range(20):
                slow += 1
            x.fill(value)
            totals.append(f(x).mean())
            x.fill(-100)
        assert [total.item() for total in totals] == list(range(2, 10))


@pytest.mark.gpu
def test_torch_can_capture_a_warm_call_in_a_graph(torch):
    f, x = jit(lambda x, scale: (x * scale + BASE[0, 0]).sum(0)), torch.zeros(64, 8, device="cuda")
    f(x, 2.0)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = f(x, 2.0)
    x.fill_(3)
    jax.clear_caches()
    gc.collect()
    jit(lambda x: x - 7 * BASE[0, 0])(x)  # This constant would get the graph's memory, if that had been freed.
    graph.replay()
    np.testing.assert_array_equal(y.cpu(), 64 * (6 + BASE[0, 0]))


@pytest.mark.gpu
def test_threads_with_their_own_default_streams_drop_xlas_results():
    cupy = pytest.importorskip("cupy")
    f = ft.jit(lambda x: (x @ x) * 2)

    def work(number):
        with cupy.cuda.Stream.ptds:
            x = cupy.full((512, 512), number, np.float32)
            totals = [f(x).max() for _ in range(20)]
            return {float(total) for total in totals}

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [{1024.0 * number**2} for number in range(4)]


@pytest.mark.gpu
def test_torch_running_out_of_memory_names_the_kernel(torch):
    x = torch.ones(1 << 19, device="cuda")
    with pytest.raises(ft.KernelError, match="kernel fusetrace_mul: out of memory"):
        jit(lambda x: x[:, None] * x)(x)


@pytest.mark.filterwarnings("ignore")
def test_torchs_tracer_is_refused(torch):
    f = ft.jit(lambda x: x + 1)
    f(torch.ones(4))
    with pytest.raises(ValueError, match=r"torch\.jit\.trace"):
        torch.jit.trace(lambda x: f(x) * 2, torch.ones(4))
