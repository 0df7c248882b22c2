"""The statements of random programs. Each function gives an expression in `x`, and may add other operands first.

They leave out what has no single right answer: colliding `set` scatters, the sign and payload of a computed NaN,
and products so long that whether they overflow depends on their order.
"""

import math
from collections.abc import Callable

from fusetrace.testing.fuzzer import forms, loops, products, sorts, updates
from fusetrace.testing.fuzzer.arrays import RandomArray
from fusetrace.testing.fuzzer.draft import ProgramBuilder, Unsuitable
from fusetrace.testing.fuzzer.program import Value

Operation = Callable[[ProgramBuilder, Value], str]

OPERATIONS: list[Operation] = []
"""Each appears as many times as its weight."""

_LONGEST_PRODUCT = 8


def weight(times: int) -> Callable[[Operation], Operation]:
    def register(operation: Operation) -> Operation:
        OPERATIONS.extend([operation] * times)
        return operation

    return register


def _reduced_axes(draft: ProgramBuilder, x: Value) -> tuple[int, ...]:
    axes = draft.axes(x)
    if x.dtype.startswith(("float8", "float4")) and math.prod(x.shape[axis] for axis in axes) > 16:
        raise Unsuitable  # JAX, the reference, can take minutes to compile such a reduction for the CPU.
    if x.dtype == "float8_e8m0fnu":
        raise Unsuitable  # It has no zero, so a sum starts from NaN, which XLA leaves out if there is one term.
    return axes


def _as_factors(x: Value) -> str:
    """Large factors could overflow before they meet a zero in one order, and not in another."""
    return f"jnp.clip({x}, -99, 99)" if x.dtype in ("bfloat16", "float32", "float64") else x.name


def _resized(shape: tuple[int, ...], axis: int, extent: int) -> tuple[int, ...]:
    return (*shape[:axis], extent, *shape[axis + 1 :])


def _at_axis(axis: int, index: object) -> str:
    return f"[{':, ' * axis}{index}]"


def _slices(draft: ProgramBuilder, x: Value) -> str:
    def one(extent: int) -> str:
        if not extent or not draft.one_in(2):
            return ":"
        start = draft.rng.choice((0, 1, extent // 2, draft.rng.randrange(extent))) % extent
        stop = draft.rng.choice(
            (extent, extent, start + (extent - start + 1) // 2, draft.rng.randint(start + 1, extent))
        )
        return draft.rng.choice((f"{start}:{stop}",) * 4 + (f"{start}:{stop}:2", f"{start}::3", "::-1", f"{start}"))

    return f"[{', '.join(map(one, x.shape)) or '...'}]"


@weight(9)
def unary(draft: ProgramBuilder, x: Value) -> str:
    if x.dtype == "bool":
        return f"~{x}"
    if x.is_complex:
        return draft.rng.choice(forms.EXACT_COMPLEX_UNARY if draft.exact else forms.COMPLEX_UNARY).format(x=x)
    floats = forms.EXACT_UNARY if draft.exact else forms.RARE_FLOAT_UNARY if draft.one_in(4) else forms.FLOAT_UNARY
    return draft.rng.choice(floats if x.is_float else forms.INTEGER_UNARY).format(x=x)


@weight(1)
def special(draft: ProgramBuilder, x: Value) -> str:
    if draft.exact or x.dtype not in ("float32", "float64") or not draft.one_in(2):
        raise Unsuitable
    a, b = (draft.assign(f"jnp.tanh(jnp.nan_to_num({each})) + 2") for each in (x, draft.like(x.shape, x.dtype)))
    return draft.rng.choice(forms.SPECIAL_FUNCTIONS).format(a=a, b=b)


@weight(2)
def primitive(draft: ProgramBuilder, x: Value) -> str:
    """Those of `lax` that `jnp` reaches rarely or never."""
    if x.is_complex:
        raise Unsuitable
    y, z = draft.like(x.shape, x.dtype), draft.like(x.shape, x.dtype)
    # A total order sees the sign of a NaN, which is unspecified once it has been computed.
    extra = forms.OF_ONE_SHAPE_FLOAT * bool(x.array and y.array) if x.is_float else forms.OF_ONE_SHAPE_INTEGER
    return draft.rng.choice(forms.OF_ONE_SHAPE + extra).format(x=x, y=y, z=z)


@weight(16)
def binary(draft: ProgramBuilder, x: Value) -> str:
    choices: tuple[str, ...]
    if x.is_float:
        choices = forms.EXACT_BINARY if draft.exact else forms.FLOAT_BINARY
    elif x.is_complex:
        choices = forms.EXACT_COMPLEX_BINARY if draft.exact else forms.COMPLEX_BINARY
    else:
        choices = forms.BITWISE + forms.ORDERING if x.dtype == "bool" else forms.INTEGER_BINARY
    operands = [x, draft.partner(x)]
    draft.rng.shuffle(operands)
    form = draft.rng.choice(choices)
    if x.dtype == "float64" and "nextafter" in form:
        # Next to zero lie the subnormals of float64, which no reference keeps.
        operands[0] = draft.assign(f"jnp.where({operands[0]} == 0, 1, {operands[0]})")
    return form.format(x=operands[0], y=operands[1])


@weight(3)
def select(draft: ProgramBuilder, x: Value) -> str:
    if len(x.shape) >= 2 and draft.one_in(4):
        return f"jnp.tril({x}, {draft.rng.randint(-1, 2)})"
    if x.dtype == "bool":
        y = draft.partner(x, draft.dtype())
        return f"jnp.where({x}, {y}, {draft.partner(x, y.dtype)})"
    other = "-jnp.inf" if x.is_float and draft.one_in(4) else draft.partner(x)
    return f"jnp.where({draft.partner(x, 'bool')}, {x}, {other})"


@weight(6)
def cast(draft: ProgramBuilder, x: Value) -> str:
    if x.is_complex:
        return (
            f"{x}.astype(jnp.{draft.complex_dtype()})" if draft.one_in(2) else f"{x}.imag.astype(jnp.{draft.dtype()})"
        )
    if draft.one_in(8) and (x.array or not x.is_float):
        return f"lax.bitcast_convert_type({x}, jnp.{draft.rng.choice(('uint8', 'int16', 'uint32', 'int4'))})"
    return f"{x}.astype(jnp.{draft.dtype()})"


@weight(2)
def generated(draft: ProgramBuilder, x: Value) -> str:
    key = f"jax.random.key({draft.rng.randrange(9)})"
    return draft.rng.choice((
        f"{x} + lax.broadcasted_iota(jnp.int32, {x.shape}, {draft.axis(x)}).astype({x}.dtype)",
        f"{x} * jnp.full({x.shape}, 2, {x}.dtype)",
        f"jnp.where(jax.random.bernoulli({key}, 0.7, {x.shape}), {x}, jnp.zeros_like({x}))",
        f"{x} + jax.random.uniform({key}, {x.shape}, {x}.dtype)",
        f"{x} * jax.random.normal(jax.random.fold_in({key}, 3), {x.shape}, {x}.dtype)",
        f"{x} ^ jax.random.bits(jax.random.split({key})[1], {x.shape}, jnp.uint8).astype({x}.dtype)",
    ))  # fmt: skip


@weight(6)
def transpose(draft: ProgramBuilder, x: Value) -> str:
    order = list(range(len(x.shape)))
    draft.rng.shuffle(order)
    if order == sorted(order):
        raise Unsuitable
    return f"{x}.transpose{tuple(order)}"


@weight(7)
def reshape(draft: ProgramBuilder, x: Value) -> str:
    """Merges some neighbouring axes, and splits what that gives."""
    start = draft.rng.randint(0, len(x.shape))
    stop = min(start + draft.rng.choice((1, 1, 2, 2, 9)), len(x.shape))
    merged, parts = math.prod(x.shape[start:stop]), []
    for _ in range(draft.rng.choice((0, 1, 1, 2))):
        parts.append(draft.rng.choice([factor for factor in range(1, 257) if merged % factor == 0]))
        merged //= parts[-1]
    parts.append(merged)
    draft.rng.shuffle(parts)
    return f"{x}.reshape({(*x.shape[:start], *parts, *x.shape[stop:])})"


@weight(3)
def broadcast(draft: ProgramBuilder, x: Value) -> str:
    axis, count = draft.rng.randint(0, len(x.shape)), draft.rng.choice((2, 3, 4, 8, 33))
    shape = (*x.shape[:axis], count, *x.shape[axis:])
    return draft.rng.choice((
        f"jnp.broadcast_to(jnp.expand_dims({x}, {axis}), {shape})",
        f"jnp.repeat({x}, {count}, {axis})",
        f"jnp.tile({x}, {count})",
    ))  # fmt: skip


@weight(5)
def cut(draft: ProgramBuilder, x: Value) -> str:
    if draft.one_in(10):
        return f"jnp.array_split({x}, {draft.rng.randint(2, 3)}, {draft.axis(x)})[{draft.rng.randrange(2)}]"
    if draft.one_in(5):
        return f"jnp.roll({x}, {draft.rng.randint(-5, 5)}, {draft.axis(x)})"
    return f"{x}{_slices(draft, x)}"


@weight(3)
def pad(draft: ProgramBuilder, x: Value) -> str:
    edges, padded = (0, 1, 1, 2, 4, 8, -1), draft.axes(x)
    config = [
        (draft.rng.choice(edges), draft.rng.choice(edges), draft.rng.choice((0, 0, 0, 1)))
        if axis in padded
        else (0, 0, 0)
        for axis in range(len(x.shape))
    ]
    fill = draft.like((), x.dtype) if draft.one_in(3) else f"jnp.ones((), {x}.dtype)"
    return f"lax.pad({x}, {fill}, {config})"


@weight(4)
def concatenate(draft: ProgramBuilder, x: Value) -> str:
    if draft.one_in(3):
        return f"jnp.stack([{x}, {draft.like(x.shape, x.dtype)}], {draft.rng.randint(0, len(x.shape))})"
    axis, parts = draft.axis(x), [x]
    for _ in range(draft.rng.choice((1, 1, 2, 3))):
        extent = draft.rng.choice((x.shape[axis], x.shape[axis], 1, 3, 8, 0))
        parts.append(draft.like(_resized(x.shape, axis, extent), x.dtype))
    draft.rng.shuffle(parts)
    return f"jnp.concatenate([{', '.join(map(str, parts))}], {axis})"


@weight(13)
def reduce(draft: ProgramBuilder, x: Value) -> str:
    if draft.one_in(6) and not x.is_complex:
        return f"{x}.{draft.rng.choice(('argmax', 'argmin'))}({draft.axis(x)})"
    axes = _reduced_axes(draft, x)
    if not x.is_float and draft.one_in(6):
        zero = f"{x}.dtype.type(0)"
        both = f"lax.reduce(({x}, ~{x}), ({zero}, {zero}), lambda a, b: (a[0] ^ b[0], a[1] | b[1]), {axes})"
        return f"jnp.stack({both})"
    names = [
        "sum",
        "sum",
        "sum",
        "max",
        "min",
        *(("mean", "var") * (not draft.exact) if x.is_float or x.is_complex else ("any", "all")),
    ]
    if not (x.is_float or x.is_complex) or math.prod(x.shape[axis] for axis in axes) <= _LONGEST_PRODUCT:
        names.append("prod")
    name = draft.rng.choice(names)
    return f"{_as_factors(x) if name == 'prod' else x}.{name}({axes}{', keepdims=True' * draft.one_in(2)})"


@weight(8)
def normalise(draft: ProgramBuilder, x: Value) -> str:
    choices = forms.ANY_NORMALISATIONS + forms.NORMALISATIONS * (x.is_float and not draft.exact)
    return draft.rng.choice(choices).format(x=x, axes=_reduced_axes(draft, x))


@weight(4)
def cumulate(draft: ProgramBuilder, x: Value) -> str:
    axis, names = draft.axis(x), ["cumsum", "cumsum", "cumsum", "cummax", "cummin"]
    if x.is_float and not draft.exact:
        names.append("cumlogsumexp")
    if not (x.is_float or x.is_complex) or x.shape[axis] <= _LONGEST_PRODUCT:
        names.append("cumprod")
    name = draft.rng.choice(names)
    return f"lax.{name}({_as_factors(x) if name == 'cumprod' else x}, {axis}{', reverse=True' * draft.one_in(3)})"


@weight(1)
def window(draft: ProgramBuilder, x: Value) -> str:
    if x.dtype not in ("float32", "bfloat16", "float16", "int32"):
        raise Unsuitable
    axes = draft.axes(x)[:2]
    sizes, steps = (
        tuple(draft.rng.choice(choices) if axis in axes else 1 for axis in range(len(x.shape)))
        for choices in ((2, 3), (1, 2))
    )
    combine = "-jnp.inf, lax.max" if x.is_float and draft.one_in(2) else f"{x}.dtype.type(0), lax.add"
    operand = f"jnp.nan_to_num({x})" if "max" in combine and draft.one_in(2) else x  # Then it has a gradient.
    return f"lax.reduce_window({operand}, {combine}, {sizes}, {steps}, {draft.rng.choice(('VALID', 'SAME'))!r})"


@weight(4)
def gather(draft: ProgramBuilder, x: Value) -> str:
    axis, count = draft.axis(x), draft.rng.choice((1, 2, 5, 8, 33))
    extent, mode = x.shape[axis], draft.rng.choice(("clip", "fill"))
    if draft.one_in(4):
        return f"lax.dynamic_slice_in_dim({x}, {draft.indices((), extent)}, {min(count, extent)}, {axis})"
    if draft.one_in(3):
        positions = draft.indices(_resized(x.shape, axis, count), extent)
        # The default fill is NaN, and complex NaNs have no order, so their maximum would have no single right answer.
        fill = ", fill_value=1" * (mode == "fill" and x.is_complex)
        return f"jnp.take_along_axis({x}, {positions}, {axis}, mode={mode!r}{fill})"
    positions = draft.indices(draft.rng.choice(((count,), (count,), (2, count), ())), extent)
    return f"{x}.at{_at_axis(axis, positions)}.get(mode={mode!r}{', fill_value=1' * (mode == 'fill')})"


@weight(4)
def scatter(draft: ProgramBuilder, x: Value) -> str:
    axis, count = draft.axis(x), draft.rng.choice((1, 2, 5, 8, 33))
    extent, form = x.shape[axis], draft.rng.randrange(5)
    if form == 0:
        where = _slices(draft, x)
        return f"{x}.at{where}.{draft.rng.choice(('set', 'add'))}({draft.partner(draft.assign(f'{x}{where}'))})"
    if form == 1:
        update = draft.like(_resized(x.shape, axis, min(count, extent)), x.dtype)
        return f"lax.dynamic_update_slice_in_dim({x}, {update}, {draft.indices((), extent)}, {axis})"
    updates = draft.like(_resized(x.shape, axis, count), x.dtype)
    target = f"jnp.zeros_like({x})" if draft.one_in(3) else x
    if form == 2:
        order = draft.argument(RandomArray((count,), "int32", "distinct", draft.rng.randrange(100)))
        where = _at_axis(axis, f"{order} * {draft.rng.randint(1, 3)}")
        return f"{target}.at{where}.set({updates}, unique_indices=True)"
    # With repeated positions, a narrow float rounds after each update, so its sum depends on their order.
    names = ("max", "min", *("add",) * 3 * (not x.is_float or x.dtype in ("float32", "float64")))
    where, mode = _at_axis(axis, draft.indices((count,), extent)), draft.rng.choice(("clip", "drop"))
    return f"{target}.at{where}.{draft.rng.choice(names)}({updates}, mode={mode!r})"


@weight(2)
def to_complex(draft: ProgramBuilder, x: Value) -> str:
    if not x.is_float:
        raise Unsuitable
    dtype = draft.complex_dtype()
    z = draft.cast(x, dtype)
    choices = [f"{z} * 1j", f"lax.complex({z}.real, {draft.like(x.shape, dtype)}.imag)", f"{z} * {draft.partner(z)}"]
    return draft.rng.choice(choices)


@weight(1)
def library(draft: ProgramBuilder, x: Value) -> str:
    if x.dtype == "float32" and len(x.shape) == 3 and x.shape[1] <= 16 and 0 not in x.shape:
        return f"lax.conv({x}, {draft.like((4, x.shape[1], 3), x.dtype)}, (1,), 'SAME')"
    if x.is_complex and not draft.exact and 0 not in x.shape:
        return f"jnp.fft.{draft.rng.choice(('fft', 'ifft'))}({x}, axis={draft.axis(x)})"
    return sorts.sort(draft, x)


weight(5)(loops.loop)
weight(6)(updates.update)
weight(6)(products.product)
weight(1)(products.product_with_itself)
