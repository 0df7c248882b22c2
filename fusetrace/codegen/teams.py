"""The C for teams of warps: the branch that each takes, its loop over tiles, and its waits for the others."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from fusetrace.codegen.indices import IndexPrinter, digit_of
from fusetrace.codegen.text import block, indented
from fusetrace.ir.index import Var
from fusetrace.ir.kernel.ops import AcquireOp, OpenRingOp, ReleaseOp, TeamOp, TileLoopOp
from fusetrace.ir.kernel.routine import Routine
from fusetrace.ir.target import WARP


def team_branch(team: TeamOp, routine: Routine, body: Iterable[str]) -> list[str]:
    """The teams are one chain of ifs. Only then does ptxas give each its own number of registers."""
    counter, threads, indices = routine.index_type.register, team.digit.var.extent, IndexPrinter()
    lines = [f"// The {team.name}"]
    if team.registers:
        lines.append(f"{'take' if team.registers > routine.registers else 'keep'}_registers<{team.registers}>();")
    if threads < WARP:
        lines += block(f"if (warp == {team.first // WARP} && is_elected())", body)
    else:
        lines.append(f"const {counter} thread = threadIdx.x{f' - {team.first}' * bool(team.first)};")
        for digit in team.digits:
            # What is the same for a whole warp comes from its number, and so stays in uniform registers.
            in_warps = replace(digit, stride=digit.stride // WARP)
            value = (
                digit_of(team.digit.var, digit)
                if digit.stride % WARP or team.first
                else digit_of(Var("warp", threads // WARP), in_warps)
            )
            lines.append(f"const {counter} {digit.var} = {indices.index(value)};")
        lines += body
    is_last = team == routine.body[-1]
    test = "" if is_last else f"if (warp < {(team.first + threads) // WARP}) "
    return [f"{'} else ' * bool(team.first)}{test}{{", *indented(lines), *["}"] * is_last]


def tile_loop(loop: TileLoopOp, counter: str, indices: IndexPrinter, body: Iterable[str]) -> Iterator[str]:
    counts = [indices.index(count) if count.is_bare else f"({indices.index(count)})" for _, count in loop.counts]
    turn = loop.digit.var.name
    number = f"banded<{loop.band}>({turn}, {counts[-2]}, {counts[-1]})" if loop.band > 1 else turn
    lines = [f"const unsigned tile = {number};"] * bool(counts)
    for place, (digit, _) in enumerate(loop.counts):
        quotient = "tile" + "".join(f" / unsigned({count})" for count in reversed(counts[place + 1 :]))
        lines.append(f"const {counter} {digit.var} = {quotient}{f' % unsigned({counts[place]})' * bool(place)};")
    yield "#pragma unroll 1"
    yield from block(
        f"for (int {turn} = block; {turn} < {' * '.join(counts) or 1}; {turn} += gridDim.x)", [*lines, *body]
    )


def open_ring(op: OpenRingOp) -> list[str]:
    return [
        f"Ring<{op.ring.slots}> {op.ring.name}({op.operands[0].name});",
        f"{op.ring.name}.open({op.fillers}, {op.drainers});",
    ]


def ring_calls(op: AcquireOp | ReleaseOp) -> list[str]:
    fills = str(op.fills).lower()
    if isinstance(op, AcquireOp):
        return [f"{op.ring.name}.acquire<{fills}>();"] + ["fence_async_proxy();"] * op.fences
    return [f"{op.ring.name}.release_by_{op.by}<{fills}>();"]
