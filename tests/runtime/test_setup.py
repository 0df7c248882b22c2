"""Whatever is missing, the message says what to install. And our picture of XLA's structures is the header's."""

import ctypes
import os
import subprocess
import sys
from types import SimpleNamespace

import jax
import pytest

from fusetrace.errors import SetupError
from fusetrace.ir.target import Target, most_blocks_per_sm
from fusetrace.runtime import backends, driver, ffi, gxx, nvrtc


@pytest.fixture(autouse=True)
def forget_what_was_found():
    remembered = (nvrtc.version, nvrtc.installed_version, driver._api, gxx.compiler)
    for function in remembered:
        function.cache_clear()
    yield
    for function in remembered:
        function.cache_clear()


def library_not_found(*_):
    raise RuntimeError("Failed to dlopen")


@pytest.mark.parametrize(("module", "use"), [("nvrtc", nvrtc.version), ("driver", driver.version)])
def test_missing_cuda_bindings(monkeypatch, module, use):
    monkeypatch.setitem(sys.modules, f"cuda.bindings.{module}", None)
    with pytest.raises(SetupError, match=r"needs cuda-bindings.*pip install cuda-bindings"):
        use()


def test_missing_nvrtc(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.nvrtc", SimpleNamespace(nvrtcVersion=library_not_found))
    with pytest.raises(SetupError, match=r"NVRTC.* was not found.*nvidia-cuda-nvrtc"):
        nvrtc.compile("", "sm_90")


def test_missing_driver(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", SimpleNamespace(cuInit=library_not_found))
    with pytest.raises(SetupError, match=r"libcuda.so.1\) was not found. Install NVIDIA's driver"):
        driver.version()


@pytest.mark.nvrtc
def test_an_architecture_that_nvrtc_does_not_know():
    with pytest.raises(SetupError, match=r"cannot compile for sm_990, only for .*sm_90.*--upgrade"):
        nvrtc.compile("", "sm_990")


@pytest.mark.nvrtc
def test_the_nvrtc_of_the_bindings_cuda_is_used_when_a_newer_one_is_installed_too(tmp_path):
    """cuda-pathfinder alone would load the newer one, which a CUDA 12 driver cannot use."""
    pytest.importorskip("cuda.pathfinder")
    if nvrtc.version()[0] != 13:
        pytest.skip("this needs NVRTC 13")
    folder = tmp_path / "nvidia" / "cuda_nvrtc" / "lib"
    folder.mkdir(parents=True)
    source = 'extern "C" int nvrtcVersion(int* major, int* minor) { *major = 12, *minor = 9; return 0; }'
    command = ["g++", "-shared", "-fPIC", "-Wl,-soname,libnvrtc.so.12", "-xc++", "-", "-o", folder / "libnvrtc.so.12"]
    subprocess.run(command, input=source, text=True, check=True)
    (tmp_path / "cuda_bindings-12.9.0.dist-info").mkdir()
    (tmp_path / "cuda_bindings-12.9.0.dist-info" / "METADATA").write_text("Name: cuda-bindings\nVersion: 12.9.0\n")
    script = "from fusetrace.runtime import nvrtc; print(nvrtc.installed_version())"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "(12, 9)\n"


def test_blocks_per_sm_are_those_of_cudas_occupancy_calculator():
    expected = {80: 32, 86: 16, 87: 16, 88: 16, 89: 24, 90: 32, 100: 32, 101: 24, 103: 32, 110: 24, 120: 24, 121: 24}
    assert {n: most_blocks_per_sm(Target(arch=f"sm_{n}", cluster_size=1)) for n in expected} == expected


def test_missing_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SetupError, match=r"apt install g\+\+"):
        gxx.compiler()


def test_a_system_that_the_emulator_does_not_run_on(monkeypatch):
    monkeypatch.setattr("platform.system", lambda: "Darwin")
    with pytest.raises(SetupError, match=r"runs on Linux .* this is Darwin"):
        gxx.compiler()


def test_backends_without_a_gpu(monkeypatch):
    monkeypatch.setattr(backends, "local_gpus", tuple)
    assert backends.resolve_backend("auto") == "emulator"
    assert backends.target_for("auto") == Target()
    with pytest.raises(SetupError, match=r'JAX sees no GPU.*jax\[cuda13\].*backend="emulator"'):
        backends.resolve_backend("cuda")


def test_backends_with_a_gpu(monkeypatch):
    monkeypatch.setattr(backends, "gpu_ordinals", lambda: (0,))
    assert [backends.resolve_backend(name) for name in ("auto", "cuda", "emulator")] == ["cuda", "cuda", "emulator"]
    assert backends.target_for("emulator") == Target()


def test_auto_follows_jax():
    assert (backends.resolve_backend("auto") == "cuda") == (jax.default_backend() == "gpu")


def test_an_unknown_backend():
    with pytest.raises(ValueError, match="unknown backend 'gpu': use 'auto', 'cuda' or 'emulator'"):
        backends.resolve_backend("gpu")


@pytest.mark.parametrize(("value", "expected"), [("1", True), ("true", True), ("0", False), ("", False)])
def test_checking(monkeypatch, value, expected):
    monkeypatch.setenv("FUSETRACE_CHECK", value)
    assert backends.checking() is expected


def test_our_structures_match_the_installed_header():
    # Ours, XLA's, and the fields that we read or write with XLA's names for them.
    structures = [
        (ffi._Version, "Api_Version", "major_version minor_version"),
        (ffi._Metadata, "Metadata", "api_version traits"),
        (ffi._Extension, "Metadata_Extension", "type=extension_base.type metadata"),
        (ffi._Buffer, "Buffer", "dtype data rank dims"),
        (ffi._Buffers, "Args", "size buffers=args"),
        (ffi._Buffers, "Rets", "size buffers=rets"),
        (ffi._Scalar, "Scalar", "value"),
        (ffi._Attributes, "Attrs", "attrs"),
        (ffi._ErrorArguments, "Error_Create_Args", "message errc"),
        (ffi._StreamArguments, "Stream_Get_Args", "ctx stream"),
        (ffi._Api, "Api", "error_create=XLA_FFI_Error_Create stream_get=XLA_FFI_Stream_Get"),
        (ffi.CallFrame, "CallFrame", "extension_start api ctx args rets attrs"),
    ]
    facts = [
        f"XLA_FFI_Extension_Metadata == {ffi._METADATA_EXTENSION}",
        f"XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE == {ffi._COMMAND_BUFFER_COMPATIBLE}",
        f"XLA_FFI_Error_Code_INTERNAL == {ffi._INTERNAL_ERROR}",
        f"XLA_FFI_API_MINOR == {ffi._api_version()[1]}",
        f"XLA_FFI_Stream_Get_Args_STRUCT_SIZE == {ctypes.sizeof(ffi._StreamArguments)}",
    ]
    for ours, theirs, fields in structures:
        for field in fields.split():
            names = field.split("=")
            facts.append(f"offsetof(XLA_FFI_{theirs}, {names[-1]}) == {getattr(ours, names[0]).offset}")
    source = "#include <xla/ffi/api/c_api.h>\n" + "".join(f"static_assert({fact});\n" for fact in facts)
    command = ["g++", "-std=c++17", "-fsyntax-only", "-fpermissive", "-isystem", jax.ffi.include_dir(), "-xc++", "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
