"""One suite for both back ends: it runs on the GPU where JAX has one, and on the checked emulator elsewhere."""

import os

# JAX and fusetrace read these on first use, so they come before any other import.
os.environ["FUSETRACE_CHECK"] = "1"
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Several pytest workers share one GPU.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")

import dataclasses
import functools

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from fusetrace.errors import SetupError
from fusetrace.passes.kernel import rings
from fusetrace.runtime import nvrtc

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@functools.cache
def has_nvrtc():
    try:
        nvrtc.version()
    except SetupError:
        return False
    return True


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="run the tests marked slow on the emulator too")
    parser.addoption("--every-lane-arrives", action="store_true", help="for racecheck; see docs/testing.md")


def pytest_configure(config):
    """racecheck reports hazards where one lane arrives at an mbarrier for its warp, even after `__syncwarp()`."""
    real = rings._release

    def release(*args):
        op = real(*args)
        return dataclasses.replace(op, by="thread") if op.by == "warp" else op

    if config.getoption("--every-lane-arrives"):
        rings._release = release


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("JAX has no GPU")
    if item.get_closest_marker("slow") and jax.default_backend() != "gpu" and not item.config.getoption("--slow"):
        pytest.skip("slow: give --slow")
    if item.get_closest_marker("nvrtc") and not has_nvrtc():
        pytest.skip('NVRTC is missing: pip install ".[nvrtc]"')


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(autouse=True, scope="module")
def drop_executables():
    """Each CPU executable holds memory maps, and a process may have only so many."""
    yield
    jax.clear_caches()
