"""Each of these bugs, planted in a pass, is caught on a program that is right without it.

Only a wrong value or a fault in the emulator counts. A pass that crashes would show nothing about the checker.
"""

import dataclasses
import functools
import importlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusetrace as ft
from fusetrace.testing import MismatchError, check
from tests.passes.matmul_cases import CASES, TARGETS

EMULATOR_FAULT = r"kernel \w+: (out of bounds|misaligned|race|conflicting writes|unwritten (shared memory|output))"
ONE_SM = ft.Target(sm_count=1, cluster_size=1, bytes_per_us=3e3)
MANY_SMS = ft.Target(sm_count=16, threads_per_block=128, threads_per_sm=128, cluster_size=1, bytes_per_us=3e3)


def centred_and_summed(x):
    centred = x - x.max(1, keepdims=True)
    return centred, centred.sum(0)


def through_a_matmul(x):
    doubled = x * 2
    return doubled + jnp.tanh(doubled @ x)


def replacing(old, new):
    return lambda real: lambda *args: [line.replace(old, new) for line in real(*args)]


def returning(value):
    return lambda real: lambda *args, **options: value


# (where, the planted version given the real one, a program, its argument's shape, the target)
BUGS = {
    "a dropped tail guard": ("passes.index.derive:_within_tilings", returning([]), jax.nn.softmax, (3, 1001), None),
    "a whole vector stored at a ragged end": (
        "passes.lower.memory:for_every_element",
        returning(()),
        jnp.negative,
        (20_001,),
        ONE_SM,
    ),
    "a wrong identity": (
        "codegen.emit:define_reducer",
        replacing("(-f32::infinity())", "0.0f"),
        lambda x: (x - 9).max(1),
        (5, 77),
        None,
    ),
    "a missing barrier": ("passes.kernel.barriers:_Pending.barrier_before", returning(None), jnp.sum, (4096,), ONE_SM),
    "a missing barrier between steps": (
        "passes.kernel.barriers:_closed",
        lambda real: lambda body, end: (body, end),
        centred_and_summed,
        (200, 4096),
        MANY_SMS,
    ),
    "an alignment that is assumed": (
        "ir.index:Index.residue",
        returning(0),
        lambda x: x[:, :64] * 2,
        (900, 67),
        ONE_SM,
    ),
    "axes merged across a transpose": (
        "passes.domain.merge:steps_together",
        returning(True),
        lambda x: x + x.T,
        (24, 24),
        None,
    ),
    "an axis taken for a broadcast": (
        "passes.simplify.shapes:varying_axes",
        returning({0}),
        lambda x: x * 3,
        (6, 10),
        None,
    ),
    "a rounding that is optimised away": (
        "passes.simplify.algebra:_widens",
        returning(True),
        lambda x: x.astype(jnp.float8_e5m2).astype(x.dtype),
        (50,),
        None,
    ),
    "a shared divisor that is left out": (
        "passes.arithmetic:_reciprocal",
        lambda real: lambda builder, divisor: real(builder, builder.full_like(divisor, 1)),
        lambda x: jax.nn.softmax(x, 0),
        (6, 40),
        None,
    ),
    "a concatenation that reads only its last piece": (
        "passes.domain.expand:branches",
        lambda real: lambda *args: real(*args)[-1:],
        lambda x: jnp.concatenate([x[:7], -x]),
        (20,),
        None,
    ),
}


def plant_at(where, plant, monkeypatch):
    module, path = where.split(":")
    *classes, attribute = path.split(".")
    owner = importlib.import_module(f"fusetrace.{module}")
    owner = getattr(owner, classes[0]) if classes else owner
    monkeypatch.setattr(owner, attribute, plant(getattr(owner, attribute)))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", BUGS)
def test_the_bug_is_caught(name, dtype, rng, monkeypatch):
    where, plant, fn, shape, target = BUGS[name]
    x = rng.standard_normal(shape).astype(jnp.dtype(dtype))
    # On a GPU, a stray access would end the process.
    options = {"backend": "emulator", "target": target}
    check(functools.partial(fn), x, **options)

    plant_at(where, plant, monkeypatch)
    with pytest.raises((MismatchError, ft.KernelError, jax.errors.JaxRuntimeError)) as caught:
        check(functools.partial(fn), x, **options)  # A new function, so that nothing compiled is reused.
    assert caught.type is MismatchError or re.search(EMULATOR_FAULT, str(caught.value))


def with_longer_tensors(real):
    return lambda buffer, dtype, offset, extents, *rest: real(
        buffer, dtype, offset, (extents[0] + 8, *extents[1:]), *rest
    )


def fetched_too_seldom(real):
    return lambda self, side: tuple(dataclasses.replace(guard, stop=1) for guard in real(self, side))


# (where, the planted version given the real one, a case of tests/passes/matmul_cases.py, its target)
TILE_BUGS = {
    "boxes that reach past the last term": ("passes.index.matmul:TensorMap", with_longer_tensors, "bf16_nt", "wgmma"),
    "computed terms past the last": ("ir.loops:TileLoops.inside", returning(()), "operand_not_zero_at_zero", "wgmma"),
    "copied terms past the last": ("passes.index.derive:_within_tilings", returning([]), "bf16_nt", "mma_sync"),
    "results past the last row": ("passes.index.derive:_within_tilings", returning([]), "residual", "wgmma"),
    "a tile too few": (
        "passes.lower.matmul:_Teams._count",
        lambda real: lambda *args: real(*args) // 2,
        "bf16_nn",
        "wgmma",
    ),
    "a short last step": ("passes.matmul.geometry:Geometry.used_depth", lambda real: 16, "one_step", "mma_sync"),
    "a stationary operand in one stage": (
        "passes.lower.matmul:_Teams._is_missing",
        fetched_too_seldom,
        "column_sums",
        "wgmma",
    ),
}


@pytest.mark.parametrize("name", TILE_BUGS)
def test_a_bug_at_the_edge_of_a_tile_is_caught(name, monkeypatch):
    where, plant, case, target = TILE_BUGS[name]
    fn, arguments = CASES[case].fn, [np.asarray(each) for each in CASES[case].arguments()]
    options = {"backend": "emulator", "target": TARGETS[target], "matmul": "fusetrace"}
    check(functools.partial(fn), *arguments, **options)

    plant_at(where, plant, monkeypatch)
    with pytest.raises((MismatchError, ft.KernelError, jax.errors.JaxRuntimeError)) as caught:
        check(functools.partial(fn), *arguments, **options)
    assert caught.type is MismatchError or re.search(EMULATOR_FAULT, str(caught.value))


def test_the_segmenter_refuses_a_cycle_between_segments(rng, monkeypatch):
    plant_at("passes.segment.groups:Groups.leads_to", returning(False), monkeypatch)
    with pytest.raises(ft.CompileError, match="cycle"):
        check(through_a_matmul, rng.standard_normal((32, 32), dtype=np.float32))
