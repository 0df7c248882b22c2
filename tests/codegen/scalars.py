"""Awkward scalars of every dtype, and comparisons that mind NaN and the sign of zero."""

import jax
import ml_dtypes
import numpy as np

from fusetrace.ir.dtypes import BF16, BOOL, F16, F32, F64, dtype_of

ATTRS = {
    "integer_pow": [(0,), (1,), (3,), (6,), (-2,)],
    "round": [(0,), (1,)],
    "reduce_precision": [(5, 10), (8, 7), (4, 3), (2, 1), (3, 0)],
}


def variants(op, dtype):
    """The attributes to try an op with."""
    return [attrs for attrs in ATTRS.get(op.name, [()]) if dtype.is_float or min(attrs, default=0) >= 0]


def on_cpu(function, *arrays):
    with jax.default_device(jax.devices("cpu")[0]), jax.enable_x64(True):
        return jax.tree.map(np.asarray, jax.jit(function)(*arrays))


def cast(values, dtype):
    with np.errstate(all="ignore"):
        return np.asarray(values).astype(dtype.numpy)


def patterns(values):
    return values.view(f"u{values.itemsize}")


def every_value(dtype):
    return np.arange(2 if dtype == BOOL else 2**dtype.bits, dtype=f"u{dtype.numpy.itemsize}").view(dtype.numpy)


def wrapped(integers, dtype):
    return cast(np.array([integer % 2**64 for integer in integers], np.uint64), dtype)


def special_values(dtype):
    if dtype == BOOL or dtype.bits == 4:
        return every_value(dtype)
    if dtype.is_integer:
        powers = (0, 3, dtype.bits.bit_length() - 1, dtype.bits // 2, dtype.bits - 1)
        return wrapped([sign * 2**power + step for power in powers for sign in (1, -1) for step in (-1, 0, 1)], dtype)
    limits = ml_dtypes.finfo(dtype.numpy)
    # JAX on CPU flushes float64 subnormals, and nothing wider can stand in for it.
    extremes = [limits.max, limits.tiny, limits.tiny if dtype == F64 else limits.smallest_subnormal]
    magnitudes = np.array([0, 1e-10, 0.49999997, 0.5, 1, 1.5, 2, 2.5, 3, 10, 88, 1e4, np.inf, *map(float, extremes)])
    return cast([*magnitudes, *-magnitudes, np.nan], dtype)


def random_values(dtype, count, rng):
    if dtype.bits <= 8:
        return rng.permutation(np.resize(every_value(dtype), count))
    if dtype.is_integer:
        return cast(rng.integers(0, 2**64, count, np.uint64), dtype)
    return cast(rng.normal(size=count) * np.exp(2 * rng.normal(size=count)), dtype)


def operands(dtype, rng, count=2048):
    """Three arrays. The first two start with every pair of special values."""
    special = special_values(dtype)
    pairs = [grid.ravel() for grid in np.meshgrid(special, special)]
    heads = (*pairs, rng.permutation(pairs[0]))
    return [np.concatenate([head, random_values(dtype, count - head.size, rng)]) for head in heads]


def cast_sources(dtype):
    """Every value of up to 16 bits. For a wider dtype, those at and beside the ties and limits of narrower ones."""
    if dtype.bits <= 16:
        return every_value(dtype)
    if dtype.is_integer:
        ties = [2**width + odd for width in (0, 1, 2, 3, 4, 5, 8, 11, 24, 53) for odd in (0, 1, 3)]
        centres = [sign * (tie << shift) for tie in ties for shift in range(dtype.bits) for sign in (1, -1)]
        return wrapped([centre + step for centre in centres for step in (-1, 0, 1)], dtype)
    halves, brains = (cast(every_value(narrow), F32) for narrow in (F16, BF16))
    ties = [(patterns(values)[::17] | bit).view(np.float32) for values, bit in ((halves, 0x1000), (brains, 0x8000))]
    centres = cast(np.concatenate([halves[::16], brains[::32], *ties, cast([65520, -65520, 2**-25], F32)]), dtype)
    with np.errstate(all="ignore"):
        return np.concatenate([centres, np.nextafter(centres, np.inf), np.nextafter(centres, -np.inf)])


def is_subnormal(values):
    """Whether JAX on CPU may take the value for zero."""
    magnitudes = np.abs(cast(values, F64))
    return (magnitudes > 0) & (magnitudes < np.finfo(np.float64 if values.dtype == np.float64 else np.float32).tiny)


def identical(got, expected):
    """Element by element. All NaNs are one value, and the zeros are two."""
    assert got.dtype == expected.dtype
    if not dtype_of(got.dtype).is_float:
        return got == expected
    got, expected = cast(got, F64), cast(expected, F64)
    return (patterns(got) == patterns(expected)) | (np.isnan(got) & np.isnan(expected))


def complaints(label, right, got, expected, arguments):
    """Nothing if all is right, and otherwise a line about the first wrong element."""
    if right.all():
        return []
    at = np.flatnonzero(~right)[0]
    given = ", ".join(str(argument[at]) for argument in arguments)
    return [f"{label} of {given} gave {got[at]}, not {expected[at]} ({np.sum(~right)} of {right.size} are wrong)"]
