"""Sorts and top-k for random programs."""

from fusetrace.testing.fuzzer.draft import ProgramBuilder, Unsuitable
from fusetrace.testing.fuzzer.program import Value


def sort(draft: ProgramBuilder, x: Value) -> str:
    """An order is only asked of an argument, since rounding may reorder computed floats or turn a NaN's sign."""
    if x.is_complex or x.dtype.startswith(("float4", "float8_e8", "int4", "uint4")):
        raise Unsuitable
    axis, rng = draft.axis(x), draft.rng
    descending = ", descending=True" * draft.one_in(4)
    if draft.one_in(3):
        return f"jnp.sort({x}, {axis}{descending})"
    key = x if x.array or not x.is_float else draft.fresh(x.shape, x.dtype)
    count = min(x.shape[axis], rng.choice((3, 1, 2, 8, 33, x.shape[axis])))
    return rng.choice((
        lambda: f"jnp.argsort({key}, {axis}{descending})",
        lambda: f"lax.top_k(jnp.moveaxis({key}, {axis}, -1), {count})[{rng.randrange(2)}]",
        lambda: f"lax.sort(({key}, {x}), {axis})[1]",
        lambda: f"lax.sort(({draft.indices(x.shape, 2)}, {key}, {x}), {axis}, num_keys=2)[2]",
    ))()  # fmt: skip
