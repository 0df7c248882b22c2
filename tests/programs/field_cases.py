"""Cases for fusetrace, each shaped like a fault reported against another fusion compiler.

A case takes a ``numpy.random.Generator`` and returns ``(fn, args)``. ``fusetrace.jit(fn)(*args)``
must match ``jax.jit(fn)(*args)`` on CPU: integers and booleans exactly, float32 to rtol 1e-4,
bfloat16 and float16 to rtol 2e-2, with NaN equal to NaN. The layout of the arguments is part of
the case, so pass them as they are. ``.source`` links to the report.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import lax

CASES: dict[str, Callable] = {}


def case(source):
    def register(build):
        build.source = source
        return CASES.setdefault(build.__name__, build)

    return register


def positive(rng, shape, dtype=np.float32):
    """Values in [0.5, 1.5): sums of them never cancel."""
    return rng.uniform(0.5, 1.5, shape).astype(dtype)


# Indexing: reshape, pad, flip


@case("https://github.com/NVIDIA/Fuser/issues/413")
def reshape_across_expanded_axis(rng):
    """Reshape regroups an expanded axis with a real one, which limits the vector width."""
    x = rng.standard_normal((1536, 4), dtype=np.float32)

    def fn(x):
        tiled = jnp.broadcast_to(x[:, None, :], (1536, 5, 4))
        return tiled.reshape(1536, 4, 5).swapaxes(0, 1).reshape(-1, 5)

    return fn, (x,)


@case("https://github.com/NVIDIA/Fuser/issues/3374")
def pad_unit_axis_merge_and_reduce(rng):
    """Size-1 axes padded to 2, transposed, merged and reduced, with gaps between input rows."""
    x = positive(rng, (7, 1031, 6))[:, :, 2:4]
    w = positive(rng, (1031, 2))
    columns = positive(rng, (7, 1031, 3))

    def fn(x, w, even, odd):
        pairs = jnp.pad(even, ((0, 0), (0, 0), (0, 1))) + jnp.pad(odd, ((0, 0), (0, 0), (1, 0)))
        rows = (pairs + x * w).transpose(1, 0, 2).reshape(1031, 14)
        return rows, rows.sum(axis=0)

    return fn, (x, w, columns[:, :, :1], columns[:, :, 2:])


@case("https://github.com/pytorch/pytorch/issues/187027")
def flip_of_repeated_flatten(rng):
    """A flip under div and mod: a simplified index goes negative, where C division is not floor."""
    x = rng.standard_normal((9, 7), dtype=np.float32)
    backwards = rng.standard_normal((7, 9), dtype=np.float32)[::-1, ::-1].T

    def fn(x, backwards):
        return tuple(jnp.repeat((a * 2).ravel(), 3)[::-1] for a in (x, backwards))

    return fn, (x, backwards)


# Broadcast, empty and high-rank shapes


@case("https://github.com/NVIDIA/Fuser/issues/1678")
def reduce_stride_zero_input(rng):
    """Stride-0 axes keep their full extent, both when reduced and when left in the result."""
    constant = np.broadcast_to(positive(rng, ()), (6, 11))
    rows = np.broadcast_to(positive(rng, (11,)), (6, 11))

    def fn(constant, rows):
        return constant.sum(axis=0), rows.sum(axis=0), rows.sum(axis=1), rows.prod(axis=0)

    return fn, (constant, rows)


@case("https://github.com/NVIDIA/Fuser/issues/1270")
def empty_inner_and_outer_reductions(rng):
    """Zero-size operands reduced along the empty axis (all zeros) and across it (empty result)."""
    a = positive(rng, (7, 0), ml_dtypes.bfloat16)
    b = positive(rng, (7, 0), ml_dtypes.bfloat16)

    def fn(a, b):
        gain = jnp.full((7, 0), 3.0, jnp.float32)
        return (a * gain).sum(axis=1), (b * gain).sum(axis=0)

    return fn, (a, b)


@case("https://github.com/jax-ml/jax/issues/40412")
def high_rank_reduction_with_unit_axes(rng):
    """Rank 9 with size-1 axes beside the reduced one overruns a fixed maximum rank."""
    a = positive(rng, (2, 1, 3, 2, 5, 1, 4, 3, 4))
    b = positive(rng, (4, 3, 4, 1, 5, 2, 3, 1, 2)).T

    def fn(a, b):
        # max, not sum: on CPU, jaxlib 0.10.2 itself crashes on a high-rank sum of products.
        return (a * b).max(axis=3)

    return fn, (a, b)


# Vectorisation against alignment and strides


@case("https://github.com/pytorch/pytorch/issues/108472")
def slice_of_offset_view(rng):
    """A slice offset adds to the input's own offset, which may also break vector alignment."""
    buffer = rng.standard_normal(4200, dtype=np.float32)
    halves = rng.standard_normal(4200).astype(np.float16)

    def fn(aligned, shifted, half):
        return shifted[24:56], aligned[8:2056] + shifted[8:2056], -half[8:2056]

    return fn, (buffer[64:4160], buffer[3:4099], halves[1:4097])


@case("https://github.com/NVIDIA/Fuser/issues/4888")
def softmax_with_odd_pitch_mask(rng):
    """A slice of an intermediate has a vectorisable width but an odd row pitch."""
    scores = rng.standard_normal((1, 3, 96, 256)).astype(ml_dtypes.bfloat16)
    penalty = -rng.integers(1, 5, (96, 257)).astype(np.float32).astype(ml_dtypes.bfloat16)
    hidden = rng.random((96, 257)) < 0.3

    def fn(scores, penalty, hidden):
        bias = jnp.where(hidden, penalty, 0)
        logits = scores.astype(jnp.float32) * 0.25 + bias[None, None, :, :256]
        return bias, jax.nn.softmax(logits, axis=-1).astype(jnp.bfloat16)

    return fn, (scores, penalty, hidden)


# Segmentation and outputs


@case("https://github.com/NVIDIA/Fuser/issues/4459")
def group_norm_backward_segment_cycle(rng):
    """Per-group and per-channel reductions are chained, so merging segments can form a cycle."""
    x = positive(rng, (3, 4, 5, 9, 9))
    centre = (positive(rng, (4, 3)) / 4).T
    gain = positive(rng, (20,))
    padded_grad = positive(rng, (3, 20, 11, 11))

    def fn(x, centre, gain, padded_grad):
        grad = lax.pad(padded_grad, 0.0, [(0, 0, 0), (0, 0, 0), (-1, -1, 0), (-1, -1, 0)])
        centred = x - centre[:, :, None, None, None]
        scaled = (grad * gain[:, None, None]).reshape(x.shape)
        slope = (scaled * centred).mean(axis=(2, 3, 4), keepdims=True)
        level = scaled.mean(axis=(2, 3, 4), keepdims=True)
        dx = (scaled + level + slope * centred).reshape(grad.shape)
        dgain = (grad * centred.reshape(grad.shape)).sum(axis=(0, 2, 3))
        return dx, dgain, dx.sum(axis=(0, 2, 3)), grad.sum(axis=(0, 2, 3))

    return fn, (x, centre, gain, padded_grad)


@case("https://github.com/csarofeen/pytorch/issues/1958")
def repeated_and_forwarded_outputs(rng):
    """One value is returned several times, next to an input that is returned untouched."""
    x = rng.standard_normal((3, 10, 6), dtype=np.float32)[:, ::2]

    def fn(x):
        y = jnp.maximum(x, 0)
        return y, y, x, y, x

    return fn, (x,)


# Special values and floating-point rounding


@case("https://github.com/pytorch/pytorch/issues/75622")
def extrema_of_infinite_rows(rng):
    """Max and min must start from an infinity, not the largest finite value, and must keep NaN."""
    x = rng.standard_normal((5, 77), dtype=np.float32)
    x[0] = -np.inf
    x[1] = np.inf
    x[2, 40] = np.nan

    def fn(x):
        return x.max(axis=1) * 0.5, x.min(axis=1) * 0.5

    return fn, (x,)


@case("https://github.com/pytorch/pytorch/issues/185610")
def minimum_of_signed_zeros(rng):
    """Minimum and maximum order -0.0 below +0.0, whichever operand holds it."""
    values = np.array([-0.0, 0.0, -2.0, 2.0], ml_dtypes.bfloat16)
    a = np.repeat(values, 12)
    b = np.tile(values, 12)
    order = rng.permutation(48)

    def fn(a, b):
        low, high = jnp.minimum(a, b), jnp.maximum(a, b)
        return jnp.signbit(low), jnp.signbit(high), 1 / low

    return fn, (a[order], b[order])


@case("https://github.com/openxla/xla/issues/41605")
def narrowing_round_trip_is_kept(rng):
    """A cast down and back up rounds the value, so the pair cannot be removed."""
    x = rng.standard_normal((13, 31), dtype=np.float32)

    def fn(x):
        return tuple(x - x.astype(t).astype(jnp.float32) for t in (jnp.bfloat16, jnp.float16))

    return fn, (x,)


@case("https://github.com/pytorch/pytorch/issues/151018")
def integers_to_tiny_floats(rng):
    """Casts between integers and fp8 or fp4 have no direct instruction, and the length is odd."""
    wide = rng.choice(np.array([0, 1, -3, 7, -12, 47, -97, 195], np.int32), 67)
    small = rng.choice(np.array([0, 1, -1, 2, -3, 4, -6, 6], np.int32), 67)

    def fn(wide, small):
        e5m2, e4m3 = wide.astype(jnp.float8_e5m2), wide.astype(jnp.float8_e4m3fn)
        e2m1 = small.astype(jnp.float4_e2m1fn)
        return e5m2, e4m3, e2m1, e5m2.astype(jnp.int32)

    return fn, (wide, small)


@case("https://github.com/pytorch/pytorch/issues/197089")
def variance_far_from_zero(rng):
    """With a mean far above the spread, a one-pass variance cancels; one result has rank 0."""
    x = rng.standard_normal((6, 1003), dtype=np.float32) + np.float32(300)

    def fn(x):
        return x.var(axis=1), x.std(ddof=1)

    return fn, (x,)


# Integers and booleans


@case("https://github.com/Lightning-AI/lightning-thunder/issues/808")
def integer_division_of_mixed_signs(rng):
    """Integer division stays exact past 2**24, and floor is not truncation when signs differ."""
    a = rng.integers(-(2**30), 2**30, (9, 14), dtype=np.int32)
    b = rng.choice(np.array([-1000, -7, -2, -1, 1, 3, 8, 4097], np.int32), (9, 14))

    def fn(a, b):
        return a // b, a % b, lax.div(a, b), lax.rem(a, b), a // 4, a % -4

    return fn, (a, b)


@case("https://github.com/pytorch/pytorch/issues/143566")
def shift_by_full_width(rng):
    """A shift by the bit width or more pushes every bit out, where C leaves it undefined."""
    words = rng.integers(-(2**31), 2**31, (12, 1), dtype=np.int32)
    octets = rng.integers(-128, 128, (12, 1), dtype=np.int8)
    counts = np.array([0, 1, 7, 8, 9, 31, 32, 33, 64], np.int32)

    def fn(words, octets, counts):
        results = []
        for x in (words, octets):
            x, n = jnp.broadcast_arrays(x, counts.astype(x.dtype))
            results += [(x << n).astype(jnp.int32), x >> n, lax.shift_right_logical(x, n)]
        return tuple(results)

    return fn, (words, octets, counts)


@case("https://github.com/pytorch/pytorch/issues/174069")
def argmax_of_booleans(rng):
    """Reductions over a middle boolean axis: ties are everywhere and the first index wins."""
    first_true = rng.integers(0, 14, (5, 1, 37))
    mask = np.arange(12)[:, None] >= first_true

    def fn(mask):
        return mask.argmax(axis=1), mask.argmin(axis=1), mask.max(axis=1), mask.sum(axis=1)

    return fn, (mask,)


# Gather and scan


@case("https://github.com/pytorch/pytorch/issues/100343")
def out_of_range_gather_into_sum(rng):
    """A gather fused into a reduction must clamp or fill its out-of-range indices."""
    table = positive(rng, (4, 19))
    index = rng.integers(-4, 4, (6, 3), dtype=np.int32)
    index[[0, 2, 3, 5], [1, 0, 2, 2]] = [4, -5, 1000, 2**31 - 1]

    def fn(table, index):
        clamped = table.at[index].get(mode="clip")
        filled = table.at[index].get(mode="fill", fill_value=100.0)
        return clamped.sum(axis=1), filled.sum(axis=1)

    return fn, (table, index)


@case("https://github.com/pytorch/pytorch/issues/180221")
def cumsum_with_broadcast_operand(rng):
    """A middle-axis scan, one element past a power of two, reads an operand broadcast along it."""
    x = positive(rng, (1, 1025, 24))
    bias = positive(rng, (24,))

    def fn(x, bias):
        return jnp.cumsum(x + bias, axis=1)

    return fn, (x, bias)


# Launch limits


@case("https://github.com/pytorch/pytorch/issues/120125")
def transpose_with_long_batch(rng):
    """A batched transpose has more batches than the 65535 a grid allows along y or z."""
    x = rng.standard_normal((70001, 15), dtype=np.float32)

    def fn(x):
        return (x.reshape(-1, 3, 5).swapaxes(1, 2) * 2).reshape(-1, 3)

    return fn, (x,)


@case("https://github.com/csarofeen/pytorch/issues/1993")
def hundreds_of_arguments(rng):
    """The pointers to one fusion's inputs alone exceed 4096 bytes of kernel parameters."""
    parts = tuple(positive(rng, (3, 8)) for _ in range(520))

    def fn(*parts):
        return sum(parts)

    return fn, parts
