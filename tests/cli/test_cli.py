"""`python -m fusetrace`, as a user runs it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from fusetrace.cli import fuzz
from fusetrace.testing.fuzzer import record
from fusetrace.testing.fuzzer.trial import Trial


def fusetrace(*words, **environment):
    command = [sys.executable, "-m", "fusetrace", *words]
    root = Path(__file__).parents[2]
    return subprocess.run(command, env=os.environ | environment, cwd=root, text=True, capture_output=True, check=False)


def test_doctor_runs_a_kernel_which_the_cache_then_shows_and_clears(tmp_path):
    private = {"FUSETRACE_CACHE_DIR": str(tmp_path)}
    doctor = fusetrace("doctor", **private)
    assert doctor.returncode == 0 and "agrees with JAX" in doctor.stdout and "skip Python" in doctor.stdout
    assert " 0 entries" not in fusetrace("cache", **private).stdout
    assert f"{tmp_path}: 0 entries" in fusetrace("cache", "clear", **private).stdout


def test_the_commands_need_no_optional_package(tmp_path):
    for name in ("scipy", "hypothesis"):
        (tmp_path / f"{name}.py").write_text("raise ModuleNotFoundError(__name__)")
    assert fusetrace("doctor", PYTHONPATH=str(tmp_path)).returncode == 0


def test_a_cache_that_cannot_be_written_says_so(tmp_path):
    (tmp_path / "file").touch()
    assert "cannot be written" in fusetrace("cache", FUSETRACE_CACHE_DIR=str(tmp_path / "file" / "cache")).stdout
    assert "cannot be written" not in fusetrace("cache", FUSETRACE_CACHE_DIR=str(tmp_path / "new")).stdout


def test_doctor_says_what_to_install():
    doctor = fusetrace("doctor", "--require-gpu", JAX_PLATFORMS="cpu")
    assert doctor.returncode == 1 and "pip install" in doctor.stdout and "Traceback" not in doctor.stderr


def test_fuzz_runs_what_its_shard_has_not_yet_passed(tmp_path):
    out = tmp_path / "run.jsonl"
    with record.appending(out) as log:
        log(Trial(1, "passed", frozenset(["program: earlier"])))
        log(Trial(2, "passed"))
        log(Trial(3, "failed"))
    out.write_text(out.read_text() + '{"version": 1, "se')
    fuzz = fusetrace("fuzz", "--count", "5", "--shard", "1/2", "--two-extents", "--out", str(out))
    assert fuzz.returncode == 0 and "2 passed, 0 failed" in fuzz.stdout and "earlier (1)" in fuzz.stdout
    assert record.read_record(out)[3].verdict == "passed" and len(out.read_text().splitlines()) == 5


@pytest.mark.parametrize("text", ["my notes", '{"version": 2, "seed": 1}'])
def test_a_file_that_is_not_a_record_of_this_version_is_refused(text, tmp_path):
    (tmp_path / "notes").write_text(text)
    with pytest.raises(ValueError, match=r"line 1 of .*notes is not the record"):
        record.read_record(tmp_path / "notes")


@pytest.mark.parametrize("words", [("--shard", "2/2"), ("--count", "0")])
def test_fuzz_refuses_bad_options(words):
    fuzz = fusetrace("fuzz", *words)
    assert fuzz.returncode == 2 and f"{words[1]!r} is not" in fuzz.stderr


def test_run_compiles_an_unchanged_script_and_gives_an_account(tmp_path):
    (tmp_path / "layers.py").write_text("import jax\n@jax.jit\ndef double(x):\n    return x * 2\n")
    script = tmp_path / "script.py"
    script.write_text(
        "import atexit, sys, layers\n"
        "atexit.register(lambda: print(layers.double(2.0), sys.argv[1:], sys.modules['__main__'].x))\n"
        "x = __name__\nsys.exit(3)\n"
    )
    command = [sys.executable, "-m", "fusetrace", "run", script, "--matmul", "x"]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], text=True, capture_output=True, check=False)
    assert (run.returncode, run.stdout) == (3, "4.0 ['--matmul', 'x'] __main__\n")
    assert "fusetrace compiled 1 function to 1 kernel" in run.stderr
    assert "layers.py:2: 1 kernel" in run.stderr


@pytest.mark.parametrize("jobs", [2, 4, 10])
def test_fuzz_spreads_the_seeds_of_attention_over_all_jobs(jobs):
    shares = fuzz._shares(list(range(10_000)), jobs)
    assert sorted(seed for share in shares for seed in share) == list(range(10_000))
    assert max(sum(seed % 20 == 2 for seed in share) for share in shares) < 1.5 * 500 / jobs
