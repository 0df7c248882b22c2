"""The GPU path with no GPU: the real cuda-bindings, NVRTC and XLA handler, over a stand-in for the driver library.

The stand-in cannot be unloaded, so the scenarios run in a process of their own.
"""

import contextlib
import ctypes
import dataclasses
import functools
import gc
import io
import itertools
import multiprocessing
import os
import re
import subprocess
import sys
import types
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

import fusetrace as ft
from fusetrace.cli import demo
from fusetrace.cli.main import main
from fusetrace.errors import KernelError, SetupError
from fusetrace.frontend.compilation import to_xla
from fusetrace.frontend.interop import dlpack
from fusetrace.frontend.interop.devices import device_at
from fusetrace.frontend.interop.libraries import library_of
from fusetrace.frontend.primitives.call import call_p
from fusetrace.ir.plan import Launch
from fusetrace.ir.target import Target
from fusetrace.runtime import backends, bridge, driver, ffi, nvrtc
from fusetrace.runtime.emulator.machine import EmulatedKernel
from tests.frontend import standin_cupy
from tests.frontend.other_libraries import StandIn, call_with
from tests.runtime.handwritten import apply, handwritten

pytestmark = pytest.mark.nvrtc

H100, A100, T4, SLICE = range(4)
STREAM = 0x7F12_3456_7890
ADD_ONE = handwritten("add_one", "*out = *in + 1;", grid=48, block=96)


@pytest.fixture(scope="module")
def fake_driver(tmp_path_factory):
    library = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    source = Path(__file__).with_name("fake_driver.cc")
    subprocess.run(["g++", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", library], check=True)
    return library


@contextlib.contextmanager
def process_with(library):
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, initializer=install, initargs=(str(library),)) as pool:
        yield lambda scenario, *arguments: pool.submit(scenario, *arguments).result()


@pytest.fixture(scope="module")
def isolated(fake_driver):
    with process_with(fake_driver) as run:
        yield run


def install(library):
    jax.config.update("jax_platforms", "cpu")
    ctypes.CDLL(library)
    variable(ctypes.c_int, "driver_version").value = 1000 * nvrtc.version()[0] + 90


def variable(kind, name):
    return kind.in_dll(ctypes.CDLL("libcuda.so.1"), name)


@contextlib.contextmanager
def failing(function, status):
    variable(ctypes.c_char * 64, "failing").value = function.encode()
    variable(ctypes.c_int, "failure").value = status
    try:
        yield
    finally:
        variable(ctypes.c_char * 64, "failing").value = b""


@contextlib.contextmanager
def current(ordinal):
    driver.call("cuCtxPushCurrent", driver.primary_context(ordinal))
    try:
        yield
    finally:
        driver.call("cuCtxPopCurrent")


def launch(loaded, stream=STREAM):
    """The result, and what the driver was told."""
    values = np.array([41, 0], np.float32)
    loaded.launch([values.ctypes.data, values.ctypes.data + 4], stream)
    return values[1], list(variable(ctypes.c_long * 9, "launched"))


def test_targets_are_read_from_the_device(isolated):
    assert isolated(driver.device_target, H100) == Target()
    a100 = isolated(driver.device_target, A100)
    assert a100.bytes_per_us == pytest.approx(Target.named("sm_80").bytes_per_us, rel=0.1)
    assert a100 == dataclasses.replace(Target.named("sm_80"), bytes_per_us=a100.bytes_per_us)


def test_the_size_of_a_cluster_is_asked_of_the_device(isolated):
    assert isolated(driver.device_target, SLICE).cluster_size == 2


def test_an_old_gpu_is_refused(isolated):
    with pytest.raises(SetupError, match=r"sm_80 \(Ampere\) or later, and the Tesla T4 is sm_75"):
        isolated(driver.device_target, T4)


def launch_on_each_gpu():
    loaded = driver.CudaKernel(ADD_ONE, [H100, A100])
    assert int(driver.call("cuCtxGetCurrent")[0]) == 0
    for ordinal in (H100, A100):
        with current(ordinal):
            assert launch(loaded) == (42, [48, 1, 1, 96, 1, 1, 0, STREAM, 0])
    with current(T4), pytest.raises(KernelError, match="kernel add_one is not loaded in the CUDA context"):
        launch(loaded)


def change_streams():
    loaded, streams = driver.CudaKernel(ADD_ONE, [H100]), [STREAM, STREAM, 0, STREAM + 16, STREAM]
    with current(H100):
        assert [launch(loaded, stream)[1][7] for stream in streams] == streams


def share_a_module():
    driver.device_target(H100)  # This loads a module of its own.
    kernel = handwritten("add_one", "*out = 1 + *in;", grid=32, cluster=16, shared_bytes=227 << 10)
    smaller = dataclasses.replace(kernel, source="// Other words.\n" + kernel.source, shared_bytes=50 << 10)
    before = variable(ctypes.c_int, "modules_loaded").value
    both = [driver.CudaKernel(each, [H100]) for each in (kernel, smaller)]
    assert variable(ctypes.c_int, "modules_loaded").value == before + 1
    with current(H100):
        assert [launch(loaded)[1][6:] for loaded in both] == [[227 << 10, STREAM, 1], [50 << 10, STREAM, 1]]


def pass_sizes_to_one_module():
    driver.device_target(H100)
    kernel = handwritten("add_one", "*out = *in + 1 + (long)buffers.at[2] + (long)buffers.at[3];", sizes=(100, -2))
    before = variable(ctypes.c_int, "modules_loaded").value
    both = [driver.CudaKernel(each, [H100]) for each in (kernel, dataclasses.replace(kernel, sizes=(0, 8)))]
    assert variable(ctypes.c_int, "modules_loaded").value == before + 1
    variable(ctypes.c_int, "size_count").value = 2
    with current(H100):
        results = [launch(loaded)[0] for loaded in both]
    variable(ctypes.c_int, "size_count").value = 0
    assert results == [140, 50]


@dataclasses.dataclass(frozen=True)
class Gpu:
    """JAX's device for one of the stand-in's GPUs. It equals the CPU device of that number, so XLA can run there."""

    local_hardware_id: int
    platform = "gpu"

    @property
    def device_kind(self):
        return driver.device_name(self.local_hardware_id)

    @property
    def compute_capability(self):
        return ("9.0", "8.0", "7.5", "9.0")[self.local_hardware_id]

    def __hash__(self):
        return hash(jax.devices()[self.local_hardware_id])

    def __eq__(self, other):
        return hash(other) == hash(self)


@contextlib.contextmanager
def xla_as_on(ordinals):
    """XLA's own calls on the CPU reach the GPU's handler, with a context and a stream that the test may change."""
    register, state = ffi.register, types.SimpleNamespace(ordinal=ordinals[0], stream=STREAM, traits={})
    state.handlers = handlers = []

    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
    def give_stream(arguments):
        ffi._StreamArguments.from_address(arguments).stream = state.stream

    api = ffi._Api(stream_get=ctypes.cast(give_stream, dict(ffi._Api._fields_)["stream_get"]))

    def register_on_cpu(target, platform, function):
        assert platform == "CUDA"
        handle = ctypes.cast(function, type(give_stream))

        @type(give_stream)
        def in_context(address):
            frame = ffi.CallFrame.from_buffer_copy(ffi.CallFrame.from_address(address))
            if state.stream and not frame.extension_start:
                api.error_create, frame.api = frame.api[0].error_create, ctypes.pointer(api)
            with current(state.ordinal):
                error = handle(ctypes.addressof(frame))
            if frame.extension_start:
                state.traits[target] = frame.extension_start[0].metadata[0].traits
            return error

        handlers.append(in_context)
        register(target, "cpu", in_context)

    with (
        mock.patch.object(backends, "local_gpus", lambda: [Gpu(ordinal) for ordinal in ordinals]),
        mock.patch.object(ffi, "register", register_on_cpu),
    ):
        yield state


def launch_through_xla(ordinals, has_compiler):
    with (
        xla_as_on(ordinals) as xla,
        mock.patch.dict(os.environ, {} if has_compiler else {"PATH": ""}),
        mock.patch.object(ffi, "addresses", wraps=ffi.addresses) as read_in_python,
    ):
        oldest = driver.device_target(ordinals[-1])
        assert backends.target_for("auto") == dataclasses.replace(oldest, warpgroup_products=len(ordinals) == 1)
        twice = jax.jit(lambda x: apply(ADD_ONE, apply(ADD_ONE, x)))
        for xla.ordinal, xla.stream in zip(ordinals, itertools.count(STREAM)):
            assert twice(np.float32(5)) == 7
            assert list(variable(ctypes.c_long * 9, "launched")) == [48, 1, 1, 96, 1, 1, 0, xla.stream, 0]

        sized = dataclasses.replace(ADD_ONE, grid=(2**31 - 1, 2, 3), block=(4, 5, 6), shared_bytes=7, sizes=(2**40, -2))
        variable(ctypes.c_int, "size_count").value = 2
        assert apply(sized, np.float32(-(2**40)), in_place=True) == -2
        assert list(variable(ctypes.c_long * 7, "launched")) == [2**31 - 1, 2, 3, 4, 5, 6, 7]
        variable(ctypes.c_int, "size_count").value = 0

        with failing("cuLaunchKernel", 2), pytest.raises(Exception, match=r"Error: kernel add_one: .*OUT_OF_MEMORY"):
            twice(np.float32(5)).block_until_ready()
        assert read_in_python.called != has_compiler

        if len(ordinals) > 1:
            xla.ordinal = T4
            with pytest.raises(Exception, match="kernel add_one is not loaded in the CUDA context"):
                twice(np.float32(5)).block_until_ready()
        xla.ordinal, xla.stream = H100, None
        with pytest.raises(Exception, match=r"(?i)stream|GPU"):
            twice(np.float32(5)).block_until_ready()
        with pytest.raises(Exception, match="a kernel that another process made"):
            jax.ffi.ffi_call("fusetrace_cuda", jax.ShapeDtypeStruct((), np.float32))(
                key=np.int64(1)
            ).block_until_ready()


@pytest.mark.parametrize(("ordinals", "has_compiler"), [((H100,), True), ((H100, A100), True), ((H100,), False)])
def test_xla_launches_skip_python_if_there_is_a_compiler(fake_driver, ordinals, has_compiler):
    with process_with(fake_driver) as run:
        run(launch_through_xla, ordinals, has_compiler)


def let_xla_capture_only_the_launches_of_loops(has_compiler):
    def add_one(x):
        return apply(ADD_ONE, x)

    def targets(f):
        return sorted(re.findall(r"custom_call @fusetrace_(\w+)", jax.jit(f).lower(np.ones(8, np.float32)).as_text()))

    def scan(body):
        return lambda x: jax.lax.scan(lambda x, _: (body(x), None), x, length=100)[0]

    jax.interpreters.mlir.register_lowering(
        call_p, functools.partial(to_xla.lower_call, platform="cuda"), platform="cpu"
    )
    with xla_as_on((H100,)) as xla, mock.patch.dict(os.environ, {} if has_compiler else {"PATH": ""}):
        assert jax.jit(lambda x: add_one(scan(add_one)(x)))(np.float32(5)) == 106
        assert xla.traits == {"fusetrace_cuda": 0, "fusetrace_cuda_capturable": ffi._COMMAND_BUFFER_COMPATIBLE}

        variable(ctypes.c_void_p, "run_kernel").value = 1  # Any kernel loads now. None is launched.
        sin, cos = jax.numpy.sin, jax.numpy.cos
        assert targets(ft.jit(sin)) == ["cuda"]
        assert targets(lambda x: ft.jit(cos)(scan(ft.jit(sin))(x))) == ["cuda", "cuda_capturable"]
        assert targets(lambda x: jax.lax.while_loop(lambda x: x[0] < 3, ft.jit(cos), x)) == ["cuda_capturable"]
        # The transform keeps the loop from becoming one kernel.
        inside = targets(ft.jit(lambda x: cos(scan(lambda x: sin(jax.numpy.fft.fft(x).real))(x))))
        assert set(inside) == {"cuda", "cuda_capturable"}


@pytest.mark.parametrize("has_compiler", [True, False])
def test_xla_captures_only_the_launches_of_loops(fake_driver, has_compiler):
    with process_with(fake_driver) as run:
        run(let_xla_capture_only_the_launches_of_loops, has_compiler)


def launch_calls_whose_keys_collide():
    kernels = [dataclasses.replace(ADD_ONE, grid=(blocks, 1, 1)) for blocks in (1, 2, 3)]
    key_of = bridge._key
    with xla_as_on((H100,)), mock.patch.object(bridge, "_key", lambda *parts: key_of(*parts) >> 32 << 32):
        for kernel in kernels * 2:
            with mock.patch.object(ffi, "addresses", None):
                assert apply(kernel, np.float32(1)) == 2
            assert variable(ctypes.c_long, "launched").value == kernel.grid[0]


def test_the_shortcut_tells_calls_apart_by_their_whole_keys(fake_driver):
    with process_with(fake_driver) as run:
        run(launch_calls_whose_keys_collide)


def run_on_each_of_several_different_gpus():
    def softmax(x):
        return jax.nn.softmax(x)

    lower_call = functools.partial(to_xla.lower_call, platform="cuda")
    jax.interpreters.mlir.register_lowering(call_p, lower_call, platform="cpu")
    x = np.random.default_rng(0).standard_normal((1, 1 << 16), np.float32)
    with xla_as_on((T4, A100, H100)) as xla, mock.patch.object(nvrtc, "compile", wraps=nvrtc.compile) as compiled:
        for xla.ordinal, arch in ((H100, "sm_90"), (A100, "sm_80")):
            f, placed = ft.jit(softmax, fallback="error"), jax.device_put(x, jax.devices()[xla.ordinal])
            lowered = f.lower(placed)
            assert lowered.target == driver.device_target(xla.ordinal)
            assert any(kernel.cluster > 1 for kernel in lowered.kernels) == (xla.ordinal == H100)
            compiled.reset_mock()
            with emulating(lowered.stages["emit"]):
                np.testing.assert_allclose(f(placed), softmax(x), rtol=1e-5)
            assert {call.args[1] for call in compiled.call_args_list} == {arch}

        assert backends.first_device("auto").local_hardware_id == A100
        old, complaint = jax.device_put(x, jax.devices()[T4]), "the Tesla T4 is sm_75"
        with pytest.warns(RuntimeWarning, match=complaint):
            np.testing.assert_allclose(ft.jit(softmax)(old), softmax(x), rtol=1e-5)
        with pytest.raises(ft.UnsupportedError, match=complaint):
            ft.jit(softmax, fallback="error")(old)
        with pytest.raises(SetupError, match=complaint):
            ft.jit(softmax, backend="cuda")(old)

        # A kernel that was loaded for one GPU is loaded again for the next.
        for xla.ordinal in (H100, A100, H100):
            assert apply(ADD_ONE, np.float32(1), backend=f"cuda:{xla.ordinal}") == 2


def test_each_computation_is_compiled_for_its_own_gpu(fake_driver):
    with process_with(fake_driver) as run:
        run(run_on_each_of_several_different_gpus)


def show_the_demo_and_the_doctor_a_t4():
    small = dataclasses.replace(demo.EXAMPLES[-1], arguments=lambda rows: [((rows, 32), np.dtype(np.float32))])
    with (
        mock.patch.object(backends, "local_gpus", lambda: [Gpu(T4)]),
        mock.patch.multiple(demo, local_gpus=backends.local_gpus, EXAMPLES=[small]),
        jax.default_device(jax.devices()[T4]),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        assert main(["demo"]) == main(["doctor"]) == 0
        assert main(["doctor", "--require-gpu"]) == 1
    return output.getvalue()


def test_the_demo_and_the_doctor_use_the_emulator_beside_an_old_gpu(isolated):
    output = isolated(show_the_demo_and_the_doctor_a_t4)
    assert "the Tesla T4 is sm_75. The kernels shown are an H100's" in output and "agrees with JAX, on" in output
    assert "ran on the CPU emulator" in output


def journal():
    """What was given to streams since the last time, as "what:stream"."""
    take = ctypes.CDLL("libcuda.so.1").take_journal
    take.restype = ctypes.c_char_p
    return take().decode().split()


@contextlib.contextmanager
def stand_in_arrays_on(ordinal, stream):
    journal()
    with mock.patch.multiple(standin_cupy.state, device_id=ordinal, stream=stream):
        yield StandIn()
    assert int(driver.call("cuCtxGetCurrent")[0]) == 0


@contextlib.contextmanager
def emulating(plan):
    """The driver's launches run the plan's kernels in turn, on the parameters that it was given."""
    launches = itertools.cycle([step for step in plan.steps if isinstance(step, Launch)])

    @ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_int64))
    def run_kernel(words):
        step = next(launches)
        buffers = [(words[n], plan.graph[node].nbytes) for n, node in enumerate(step.inputs + step.outputs)]
        sizes = tuple(words[len(buffers) : len(buffers) + len(step.kernel.sizes)])
        emulated = EmulatedKernel(dataclasses.replace(step.kernel, sizes=sizes), True)
        emulated.run(buffers[: len(step.inputs)], buffers[len(step.inputs) :])

    variable(ctypes.c_void_p, "run_kernel").value = ctypes.cast(run_kernel, ctypes.c_void_p).value
    try:
        yield
    finally:
        variable(ctypes.c_void_p, "run_kernel").value = None


def run_directly_on_the_callers_gpu_and_stream():
    table, x = np.arange(6.0) ** 2, np.arange(48.0).reshape(6, 8)
    f = ft.jit(lambda x, scale: (x.T * scale + table, x), fallback="error")
    with jax.enable_x64(True), stand_in_arrays_on(A100, 77) as library:
        with emulating(f.lower(library.rebuild(x), 0.1, target=driver.device_target(A100)).stages["emit"]):
            for scale, first in ((0.1, ["upload:77", "synchronize:77"]), (-3.7, [])):
                y, same = call_with(library, f, x, scale)
                np.testing.assert_allclose(y, x.T * scale + table, rtol=1e-14)
                np.testing.assert_array_equal(same, x)
                assert journal() == [*first, "set:77", "set:77", "launch:77", "copy:77"]
            with failing("cuLaunchKernel", 719), pytest.raises(KernelError, match=r"kernel fusetrace_.*LAUNCH_FAILED"):
                call_with(library, f, x, 1.0)
        with pytest.raises(SetupError, match="JAX does not see GPU 1"):
            call_with(library, ft.jit(jax.numpy.fft.fft), x)


def keep_constants_for_as_long_as_a_graph_may_read_them():
    x, allocations = np.ones(4, np.float32), variable(ctypes.c_int, "allocations")
    capturing = variable(ctypes.c_int, "streams_are_capturing")

    def call(f):
        with emulating(f.lower(library.rebuild(x)).stages["emit"]):
            call_with(library, f, x)

    with stand_in_arrays_on(A100, 77) as library:
        gc.collect()
        call(ft.jit(lambda x: x + 1))
        assert allocations.value == 0
        captured, other = (ft.jit(lambda x, n=n: x + np.arange(4, dtype=np.float32) ** n) for n in (2, 3))
        call(captured), call(other)
        capturing.value = 1
        call(captured)
        jax.clear_caches()
        gc.collect()
        call(ft.jit(lambda x: x + 2))
        assert allocations.value == 2  # Neither a finaliser nor a call under capture has freed the other's.
        capturing.value = 0
        call(ft.jit(lambda x: x + 3))
        assert allocations.value == 1


def leave_the_callers_gpu_current_when_xla_changes_it():
    def use_another_gpu(*args, **kwargs):
        driver.call("cuCtxSetCurrent", driver.primary_context(H100))
        return mock.MagicMock()

    def fn(x):
        use_another_gpu()
        return jax.numpy.fft.fft(x)

    with stand_in_arrays_on(A100, 77) as library, current(SLICE):
        with mock.patch("fusetrace.frontend.interop.foreign._ThroughXla", use_another_gpu):
            f = ft.jit(fn)
            f._foreign._compile((library.rebuild(np.ones(4, np.float32)),), {})
        assert int(driver.call("cuCtxGetCurrent")[0]) == int(driver.primary_context(SLICE))


def lend_memory_to_jax_after_the_callers_work():
    def import_on_stream_5(loan):
        tensor = dlpack._tensor_in(capsule := loan.__dlpack__(stream=5))
        return loan.__dlpack_device__(), (tensor.device_type, tensor.device_id), tensor.data, capsule

    with stand_in_arrays_on(A100, 77), device_at(A100), mock.patch("jax.numpy.from_dlpack", import_on_stream_5):
        exchange = dlpack.Exchange(library_of(standin_cupy.ndarray), device_at(A100))
        # Nothing may read this address on the host.
        assert exchange.to_jax(4096, (8,), np.dtype(np.float32), None)[:3] == ((2, A100), (2, A100), 4096)
    assert journal() == ["record:77", "wait:5"] and variable(ctypes.c_int, "events").value == 0


def hold_a_dropped_result_until_the_callers_stream_has_passed():
    values = np.arange(8, dtype=np.float32)
    result = mock.Mock(shape=(8,), size=8, __dlpack__=mock.Mock(side_effect=lambda stream: values.__dlpack__()))
    free = sys.getrefcount(values)
    with stand_in_arrays_on(H100, 0), device_at(H100):
        begin_call = functools.partial(dlpack.Exchange, library_of(standin_cupy.ndarray), device_at(H100))
        array = begin_call().from_jax(result, values.dtype)
        result.__dlpack__.assert_called_once_with(stream=1)
        assert array.data.ptr == values.ctypes.data
        begin_call()
        assert journal() == []
        del array
        variable(ctypes.c_int, "streams_are_busy").value = 1
        begin_call()
        assert journal() == ["record:0"] and sys.getrefcount(values) > free
        variable(ctypes.c_int, "streams_are_busy").value = 0
        begin_call()
        assert sys.getrefcount(values) == free and variable(ctypes.c_int, "events").value == 0


def wait_for_every_threads_default_stream_before_returning_a_result():
    values = np.arange(8, dtype=np.float32)
    result = mock.Mock(shape=(8,), size=8, __dlpack__=lambda stream: values.__dlpack__())
    with stand_in_arrays_on(H100, 2), device_at(H100):
        begin_call = functools.partial(dlpack.Exchange, library_of(standin_cupy.ndarray), device_at(H100))
        begin_call().from_jax(result, values.dtype)
        begin_call()
        assert journal() == ["record:1"]


def refuse_a_driver_that_is_too_old():
    for version in (11080, 12000, *([12080] if nvrtc.version()[0] > 12 else [])):
        number = variable(ctypes.c_int, "driver_version")
        number.value, newest = version, number.value
        with pytest.raises(SetupError, match=rf"supports CUDA {version // 1000}\.\d and NVRTC is .*Update the driver"):
            driver.CudaKernel(ADD_ONE, [H100])
        number.value = newest


def refuse_a_driver_that_finds_no_gpu():
    driver._api.cache_clear()
    with failing("cuInit", 100), pytest.raises(SetupError, match=r"CUDA_ERROR_NO_DEVICE.*nvidia-smi"):
        driver.version()


@pytest.mark.parametrize(
    "scenario",
    [
        launch_on_each_gpu,
        change_streams,
        share_a_module,
        pass_sizes_to_one_module,
        run_directly_on_the_callers_gpu_and_stream,
        keep_constants_for_as_long_as_a_graph_may_read_them,
        leave_the_callers_gpu_current_when_xla_changes_it,
        lend_memory_to_jax_after_the_callers_work,
        wait_for_every_threads_default_stream_before_returning_a_result,
        hold_a_dropped_result_until_the_callers_stream_has_passed,
        refuse_a_driver_that_is_too_old,
        refuse_a_driver_that_finds_no_gpu,
    ],
)
def test_scenario(isolated, scenario):
    isolated(scenario)


def launch_a_resident_grid_on_part_of_a_gpu():
    with current(H100):
        launch(driver.CudaKernel(dataclasses.replace(ADD_ONE, grid=(500, 1, 1), is_resident=True), [H100]))
    assert variable(ctypes.c_long * 9, "launched")[0] == 132 // 4


def test_a_resident_grid_shrinks_until_it_fits(isolated):
    isolated(launch_a_resident_grid_on_part_of_a_gpu)


def load_and_launch_while_failing(function):
    with current(H100):
        driver.device_target.cache_clear()
        driver.primary_context.cache_clear()
        driver._modules.clear()
        with failing(function, 2):
            launch(driver.CudaKernel(dataclasses.replace(ADD_ONE, shared_bytes=100 << 10), [H100, A100]))


@pytest.mark.parametrize(
    "function",
    [
        "cuDriverGetVersion",
        "cuDeviceGet",
        "cuDeviceGetAttribute",
        "cuDevicePrimaryCtxRetain",
        "cuCtxPushCurrent",
        "cuModuleLoadData",
        "cuModuleGetFunction",
        "cuFuncGetAttribute",
        "cuFuncSetAttribute",
        "cuOccupancyMaxPotentialClusterSize",
        "cuCtxPopCurrent",
        "cuCtxGetCurrent",
        "cuLaunchKernel",
    ],
)
def test_every_return_code_is_checked(isolated, function):
    report = rf"kernel add_one: {function} failed with CUDA_ERROR_OUT_OF_MEMORY \(the driver's words\)"
    with pytest.raises(KernelError, match=report):
        isolated(load_and_launch_while_failing, function)
