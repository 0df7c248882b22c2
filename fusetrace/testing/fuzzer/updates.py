"""Updates for random programs: those that a compiler may make in place, and those that it must not."""

import math

from fusetrace.testing.fuzzer.arrays import RandomArray
from fusetrace.testing.fuzzer.draft import ProgramBuilder, Unsuitable
from fusetrace.testing.fuzzer.program import Value


def update(draft: ProgramBuilder, x: Value) -> str:
    """A chain of updates of `x`, after which an older value may be read again."""
    if not x.shape or 0 in x.shape:
        raise Unsuitable
    versions = [x]
    for _ in range(draft.rng.choice((1, 1, 2, 3))):
        kind = draft.rng.choice((_at_one_index, _at_one_index, _of_a_block, _from_itself, _through_a_reshape))
        versions.append(draft.assign(kind(draft, versions[-1], draft.rng.choice(versions))))
    if draft.one_in(3):
        old = draft.rng.choice(versions[:-1])
        return draft.rng.choice((f"jnp.stack([{versions[-1]}, {old}])", f"{versions[-1]} * {old}[::-1]"))
    return draft.values.pop().expression


def _at_one_index(draft: ProgramBuilder, x: Value, older: Value) -> str:
    """A row, a column or an element, at constant or computed positions."""
    axes = draft.axes(x)

    def place(is_constant: bool) -> str:
        def one(extent: int) -> object:
            return draft.rng.choice((0, -1, extent // 2)) if is_constant else draft.indices((), extent)

        return f"[{', '.join(str(one(extent)) if axis in axes else ':' for axis, extent in enumerate(x.shape))}]"

    rest = [extent for axis, extent in enumerate(x.shape) if axis not in axes]
    values = f"{older}{place(True)}" if draft.one_in(3) else draft.like(() if draft.one_in(4) else rest, x.dtype)
    return f"{x}.at{place(draft.one_in(2))}.{_method(draft)}({values})"


def _of_a_block(draft: ProgramBuilder, x: Value, older: Value) -> str:
    """A block at a computed corner. It is new, or is computed from a block that it may overlap."""
    sizes = tuple(draft.rng.choice((extent, (extent + 1) // 2, 1)) for extent in x.shape)

    def corner() -> str:
        starts = (draft.indices((), extent) if draft.one_in(2) else "jnp.int32(1)" for extent in x.shape)
        return f"[{', '.join(map(str, starts))}]"

    start = corner()
    if draft.one_in(2):
        return f"lax.dynamic_update_slice({x}, {draft.like(sizes, x.dtype)}, {start})"
    block = f"lax.dynamic_slice({older}, {corner() if draft.one_in(2) else start}, {sizes})"
    return f"lax.dynamic_update_slice({x}, {block} * {draft.like((), x.dtype)}, {start})"


def _from_itself(draft: ProgramBuilder, x: Value, older: Value) -> str:
    """In place, one thread would overwrite what another has yet to read."""
    axis, shift = draft.axis(x), draft.rng.choice((1, 1, 2, 4))
    target, source = draft.rng.choice((
        (f"{shift}:", f":-{shift}"),
        (f":-{shift}", f"{shift}:"),
        ("1:-1", "2:"),
        ("1:", ":0:-1"),
        ("1::2", ":-1:2"),
        ("0", "-1"),
    ))  # fmt: skip
    before = ":, " * axis
    return f"{x}.at[{before}{target}].{_method(draft)}({older}[{before}{source}])"


def _through_a_reshape(draft: ProgramBuilder, x: Value, older: Value) -> str:
    """Some rows of `x` with its leading axes merged, as in a paged cache."""
    split = draft.rng.randint(1, len(x.shape))
    rows, rest = math.prod(x.shape[:split]), x.shape[split:]
    if draft.one_in(3):
        where, shape = f"{draft.rng.randrange(rows)}", rest
    else:
        count = min(rows, draft.rng.choice((1, 2, 5, 8)))
        order = draft.argument(RandomArray((count,), "int32", "distinct", draft.rng.randrange(100)))
        where, shape = f"{order} * {draft.rng.randint(1, rows // count)}", (count, *rest)
    return f"{x}.reshape({(-1, *rest)}).at[{where}].{_method(draft)}({draft.like(shape, x.dtype)}).reshape({x}.shape)"


def _method(draft: ProgramBuilder) -> str:
    return draft.rng.choice(("set", "set", "set", "add", "add", "multiply"))
