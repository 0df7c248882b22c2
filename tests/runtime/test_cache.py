"""The kernel cache. Whatever happens to the disk, `fetch` returns what `build` would."""

import dataclasses
import errno
import functools
import os
import shutil
import signal
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusetrace as ft
from fusetrace.frontend.compilation import compiler
from fusetrace.runtime import backends, cache, nvrtc, plans
from tests.runtime.handwritten import handwritten

CODE = b"compiled code" * 100


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSETRACE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_memory", cache._Memory())
    return tmp_path / "cache"


def builds(key="key", code=CODE):
    """Whether fetching has to build."""
    build = mock.Mock(return_value=code)
    assert cache.fetch([key], build) == code
    return build.called


def builds_in_a_new_process(key="key", code=CODE):
    cache._memory.clear()
    return builds(key, code)


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def python(script):
    """What the script prints."""
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).strip()


def test_code_is_found_in_memory_and_on_disk(folder):
    assert [builds(), builds_in_a_new_process(), builds("other")] == [True, False, True]
    for path in files(folder):
        path.unlink()
    assert not builds()


def test_the_default_folder_is_in_the_users_cache(monkeypatch, tmp_path):
    monkeypatch.delenv("FUSETRACE_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    assert cache.folder() == Path.home() / ".cache" / "fusetrace"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.folder() == tmp_path / "fusetrace"


def test_the_cache_is_private(folder):
    builds()
    assert {stat.S_IMODE(path.stat().st_mode) for path in [folder, *folder.rglob("*")]} == {0o700, 0o600}


def test_an_entry_that_others_could_have_written_is_not_used(folder, monkeypatch):
    builds()
    files(folder)[0].chmod(0o666)
    assert [builds_in_a_new_process(), builds_in_a_new_process()] == [True, False]
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert builds_in_a_new_process()


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:20], lambda data: data[:-1], lambda data: data[:-1] + b"?"],
    ids=["empty", "cut in the checksum", "cut in the code", "changed"],
)
def test_a_damaged_entry_is_rebuilt_and_repaired(folder, damage):
    builds()
    (entry,) = files(folder)
    entry.write_bytes(damage(entry.read_bytes()))
    assert [builds_in_a_new_process(), builds_in_a_new_process()] == [True, False]


def test_an_entry_under_the_wrong_name_is_not_used():
    builds("first", b"1")
    builds("second", b"2")
    cache._small_path(cache.digest(["first"])).replace(cache._small_path(cache.digest(["second"])))
    assert builds_in_a_new_process("second", b"2")


@pytest.mark.parametrize(
    ("function", "error"),
    [("os.mkdir", errno.EROFS), ("tempfile.mkstemp", errno.EACCES), ("os.replace", errno.ENOSPC)],
)
def test_a_disk_that_takes_nothing_costs_a_recompile(folder, function, error):
    with mock.patch(function, side_effect=OSError(error, os.strerror(error))):
        assert [builds(), builds(), builds_in_a_new_process()] == [True, False, True]
    assert files(folder) == []


def test_a_folder_that_is_a_file_costs_a_recompile(folder):
    folder.write_text("in the way")
    assert [builds(), builds_in_a_new_process()] == [True, True]
    assert cache.usage().entries == 0


def test_a_failed_build_is_not_remembered():
    with pytest.raises(ZeroDivisionError):
        cache.fetch(["key"], lambda: 1 / 0)
    assert builds()


def test_the_disk_is_bounded_and_keeps_what_was_used_last(monkeypatch):
    monkeypatch.setattr(cache, "SHARDS", 1)
    monkeypatch.setattr(cache, "DISK_BYTES", 4 * len(CODE) / cache.LARGE_SHARE)
    monkeypatch.setattr(cache, "_FEWEST_PER_SHARD", 100)
    builds("favourite")
    for number in range(8):
        time.sleep(0.02)  # longer than a tick of the file system's clock
        assert not builds_in_a_new_process("favourite")
        builds(number)
    assert cache.usage().entries == 3
    assert [builds_in_a_new_process(7), builds_in_a_new_process(0)] == [False, True]


def test_small_entries_stay_within_their_share_of_the_disk(monkeypatch):
    monkeypatch.setattr(cache, "SHARDS", 2)
    monkeypatch.setattr(cache, "DISK_BYTES", 32 * len(CODE))
    for number in range(60):
        builds(number)
    assert cache.usage().entries == 2 * 11


@pytest.mark.parametrize(("megabytes", "is_kept"), [(9, True), (17, False)])
def test_a_large_entry_displaces_no_small_one(monkeypatch, megabytes, is_kept):
    monkeypatch.setattr(cache, "DISK_BYTES", 64 << 20)
    monkeypatch.setattr(cache, "MEMORY_BYTES", 1 << 20)
    for number in range(200):
        builds(number)
    cache.fetch(["large"], lambda: bytes(megabytes << 20))
    assert cache.usage().entries == 200 + is_kept
    assert len(cache.fetch(["large"], bytes)) == (megabytes << 20 if is_kept else 0)


def test_memory_is_bounded_and_keeps_what_was_used_last(folder, monkeypatch):
    folder.write_text("no disk")
    monkeypatch.setattr(cache, "MEMORY_BYTES", 2 * len(CODE))
    assert [builds(key) for key in "abacab"] == [True, True, False, True, False, True]


def test_usage_and_clear(folder):
    builds("first")
    builds("second")
    (folder / "notes.txt").write_text("not ours")
    (next(folder.glob("kernels-*")) / "a folder").mkdir()
    usage = cache.usage()
    assert (usage.folder, usage.entries, usage.bytes) == (folder, 2, 2 * (32 + len(CODE)))
    assert str(usage) == f"{folder}: 2 entries, 0.0 of 512 MiB"
    cache.clear()
    assert files(folder) == [folder / "notes.txt"]
    assert builds("first")


def test_threads_build_the_same_thing_once():
    build = mock.Mock(side_effect=lambda: time.sleep(0.05) or CODE)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda _: cache.fetch(["key"], build), range(8))) == [CODE] * 8
    assert build.call_count == 1


@pytest.mark.nvrtc
def test_a_cubin_is_keyed_by_code_architecture_and_compiler(monkeypatch):
    source = handwritten("copy", "out[i] = in[i];").source
    with mock.patch.object(nvrtc, "_run", wraps=nvrtc._run) as run:
        assert nvrtc.compile(source, "sm_90") == nvrtc.compile("  // A user's line.\n" + source, "sm_90")
        assert run.call_count == 1
        nvrtc.compile(source, "sm_80")
        nvrtc.compile(source.replace("in[i]", "-in[i]"), "sm_90")
        monkeypatch.setattr(nvrtc, "installed_version", lambda: (99, 0))
        nvrtc.compile(source, "sm_90")
        assert run.call_count == 4


@pytest.mark.nvrtc
def test_a_cached_cubin_does_not_load_nvrtc():
    pytest.importorskip("nvidia", reason="only the NVRTC that pip installs is known without loading it")
    script = """
from fusetrace.runtime import nvrtc
nvrtc.compile('extern "C" __global__ void nothing() {}', "sm_90")
print("libnvrtc" in open("/proc/self/maps").read(), nvrtc.installed_version() == nvrtc.version())
"""
    assert [python(script), python(script)] == ["True True", "False True"]


@pytest.fixture
def runs_passes(monkeypatch):
    """Whether the first call of a function runs the passes. Its result must be JAX's."""
    monkeypatch.setenv("FUSETRACE_CHECK", "0")

    def call(fn, *args, **options):
        with mock.patch.object(compiler, "compile_graph", wraps=compiler.compile_graph) as compile_graph:
            result = ft.jit(functools.partial(fn), **options)(*args)
        np.testing.assert_array_equal(result, jax.jit(fn)(*args))
        return compile_graph.called

    return call


def test_a_plan_is_keyed_by_graph_target_and_compiler(runs_passes, monkeypatch):
    x = np.arange(8, dtype=np.float32)
    double, triple = (lambda x, factor=factor: x * factor for factor in (2, 3))
    assert [runs_passes(double, x), runs_passes(double, x), runs_passes(triple, x)] == [True, False, True]
    assert runs_passes(double, x, target=dataclasses.replace(backends.target_for("auto"), sm_count=7))
    assert runs_passes(double, x, pipeline=ft.Pipeline.default())
    with monkeypatch.context() as patch:
        patch.setenv("FUSETRACE_CHECK", "1")
        assert runs_passes(double, x)
    assert not runs_passes(double, x)
    monkeypatch.setattr(plans, "_COMPILER", "another")
    assert runs_passes(double, x)


def test_a_stored_plan_makes_this_traces_calls(runs_passes):
    def shifted(shift):
        def fn(x):
            x = jax.pure_callback(lambda x: np.asarray(x) + shift, jax.typeof(x), x)
            return jax.lax.fori_loop(0, 2, lambda _, x: -jnp.sort(x), x)

        return fn

    x = np.arange(8, dtype=np.float32)
    assert [runs_passes(shifted(shift), x) for shift in (1, 2)] == [True, False]


def test_a_stored_plan_still_refuses_its_fallbacks(runs_passes):
    def random_bits(key):
        return jax.lax.rng_bit_generator(key, (8,))[1]

    key = np.ones(4, np.uint32)
    assert runs_passes(random_bits, key)
    with pytest.raises(ft.UnsupportedError, match="rng_bit_generator"):
        runs_passes(random_bits, key, fallback="error")


def test_any_change_to_the_compiler_changes_its_identity(tmp_path):
    copy = shutil.copytree(Path(ft.__file__).parent, tmp_path / "fusetrace")
    identities = [plans._identify_compiler(copy)]
    for file in ("ir/ops.py", "passes/schedule/cost.py", "codegen/prelude/device.cuh"):
        (copy / file).write_text((copy / file).read_text() + " ")
        identities.append(plans._identify_compiler(copy))
    assert identities[0] == plans._COMPILER and len(set(identities)) == 4


def test_eight_processes_share_a_cache_while_one_is_killed_as_it_writes(folder):
    script = """
import os, signal, traceback
import numpy as np
from tests.runtime.handwritten import aligned, emulate, handwritten
from fusetrace.runtime.emulator import toolchain
from fusetrace.runtime.emulator.machine import EmulatedKernel

def work(number):
    if number == 0:
        os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    x, y = aligned(np.arange(32, dtype=np.float32)), aligned(np.zeros(32, np.float32))
    for factor in [100 + number, 2, 3]:
        emulate(EmulatedKernel(handwritten("scale", f"out[i] = {factor} * in[i];"), True), [x], [y])
        assert (y == factor * x).all()

toolchain.build_runtime()
children = []
for number in range(8):
    if child := os.fork():
        children.append(child)
        continue
    try:
        work(number)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
print([os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children])
"""
    assert python(script) == str([-signal.SIGKILL.value] + [0] * 7)
    assert [path.suffix for path in files(folder)].count(".partial") == 1
    cache.clear()
    assert files(folder) == []


def test_jaxs_persistent_cache_finds_the_right_kernel_in_another_process(tmp_path):
    script = """
import jax, numpy as np
from tests.runtime.handwritten import apply, handwritten
jax.config.update("jax_compilation_cache_dir", {folder!r})
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("/cache_hits")))
for factor in {factors}:
    kernel = handwritten("scale", f"out[i] = {{factor}} * in[i];")
    assert np.asarray(jax.jit(lambda x: apply(kernel, x))(np.ones(32, np.float32)))[0] == factor
print(sum(hits))
"""
    runs = (script.format(folder=str(tmp_path / "jax"), factors=factors) for factors in ([2, 3], [4, 3, 2]))
    assert [python(run) for run in runs] == ["0", "2"]


def test_moving_a_function_in_its_file_leaves_xla_the_same_program():
    def program_at(line):
        scope = {"jax": jax}
        exec(compile("\n" * line + "def f(x):\n    return jax.nn.softmax(x * 3)", "model.py", "exec"), scope)
        f, x = ft.jit(scope["f"], fallback="error"), np.ones((4, 8), np.float32)
        return f.lower(x).kernels[0].source, jax.jit(f).lower(x).as_text()

    (source, program), (moved_source, moved_program) = program_at(0), program_at(7)
    assert source != moved_source and program == moved_program
