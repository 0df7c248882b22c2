"""One screen about a whole model: where its time should go, its loops, and its dearest lines."""

from collections.abc import Callable, Hashable, Iterator, Sequence

from fusetrace.display.estimates import Item
from fusetrace.display.places import place_and_module
from fusetrace.ir.nodes import Branch, ControlFlow, Loop, all_nodes
from fusetrace.ir.target import Target
from fusetrace.ir.whole_kernels import LoopKernel
from fusetrace.ir.words import counted, listed, shortened

NOTHING_RUNS = "Nothing runs: every result is an argument or a constant."

_MOST_KINDS, _MOST_LOOPS, _MOST_LINES = 9, 5, 8
_LONGEST_TEXT = 110


def overview(items: Sequence[Item], target: Target) -> str:
    if not items:
        return NOTHING_RUNS
    total = _total(items)
    loops = [item for item in items if isinstance(item.node, Loop | LoopKernel)]
    lines = [_heading(items, target), "", "Estimated time by kind:", *_kinds(items, total)]
    if loops:
        lines += ["", "Loops:", *_loops(loops, target)]
    return "\n".join([*lines, "", "The dearest lines:", *_dearest(items, total)])


def _heading(items: Sequence[Item], target: Target) -> str:
    kernels = [item for item in items if item.number is not None]
    roles = [getattr(item.node, "role", "") for item in items if item.number is None]
    counts = (len(kernels), "kernel"), (roles.count("library"), "library call"), (roles.count("fallback"), "fallback")
    launches = round(sum(item.runs for item in kernels))
    repeated = f" The kernels are launched {launches:,} times." * (launches > len(kernels))
    repeated += " Each arm of a branch is taken as equally likely." * any(
        isinstance(each.node, Branch) for each in items
    )
    return (
        f"{', '.join(counted(*each) for each in counts)}.{repeated} "
        f"On {target.arch} the cost model expects {_time(_total(items))}; `fusetrace.profile` measures it."
    )


def _kinds(items: Sequence[Item], total: float) -> Iterator[str]:
    groups = _grouped([item for item in items if item.microseconds], lambda item: item.kind)
    for group in groups[:_MOST_KINDS]:
        first = group[0]
        count = counted(len(group), "call" if first.number is None else "kernel")
        bound = ", counting only the bytes that they move" * all(item.is_lower_bound for item in group)
        yield f"{_figures(group, total)}  {first.kind}: {count}{bound}"
    yield from _rest(groups[_MOST_KINDS:], "kind", total)


def _loops(items: Sequence[Item], target: Target) -> Iterator[str]:
    groups = _grouped(items, lambda item: (item.source, item.kind, _trips(item, target)))
    for first, *others in sorted(groups, key=lambda group: group[0].number is not None)[:_MOST_LOOPS]:
        where = place_and_module(first.source) + f", and {len(others):,} more like it" * bool(others)
        who = f"is in kernel {first.number}"
        if isinstance(first.node, ControlFlow):
            verdict = first.node.reason.rpartition("; ")[2]
            who = "is XLA's" + f": {shortened(verdict, _LONGEST_TEXT)}" * bool(verdict)
        yield f"  {where}: {_trips(first, target)}; it {who}"
    if len(groups) > _MOST_LOOPS:
        yield f"  and {len(groups) - _MOST_LOOPS:,} more"


def _trips(item: Item, target: Target) -> str:
    nodes = all_nodes(item.node.work) if isinstance(item.node, LoopKernel) else [item.node]
    unknown = f"trips that depend on the data (taken as {target.costs.loop.while_trips:g})"
    counts = (
        unknown if each.trips is None else counted(each.trips, "trip") for each in nodes if isinstance(each, Loop)
    )
    return listed(dict.fromkeys(counts), 3) or "a branch"


def _dearest(items: Sequence[Item], total: float) -> Iterator[str]:
    groups = _grouped([item for item in items if item.microseconds], lambda item: (item.source, item.kind))
    for group in groups[:_MOST_LINES]:
        dearest = max(group, key=lambda item: item.microseconds)
        numbers = [item.number for item in group if item.number is not None]
        which = f"kernel {listed(numbers, 3)}" if numbers else counted(len(group), "call")
        yield f"{_figures(group, total)}  {dearest.kind} ({which}) at {place_and_module(dearest.source)}"
        if dearest.source and dearest.source.text:
            yield f"{'':20}{shortened(dearest.source.text, _LONGEST_TEXT)}"
    yield from _rest(groups[_MOST_LINES:], "line", total)


def _grouped(items: Sequence[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    """The dearest group comes first."""
    groups: dict[Hashable, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return sorted(groups.values(), key=_total, reverse=True)


def _rest(groups: Sequence[Sequence[Item]], noun: str, total: float) -> Iterator[str]:
    if groups:
        yield f"{_figures([item for group in groups for item in group], total)}  {counted(len(groups), f'more {noun}')}"


def _total(items: Sequence[Item]) -> float:
    return sum(item.microseconds for item in items)


def _figures(items: Sequence[Item], total: float) -> str:
    return f"{_time(_total(items)):>11} {_total(items) / (total or 1):4.0%}"


def _time(microseconds: float) -> str:
    return f"{microseconds / 1000:,.2f} ms" if microseconds >= 1000 else f"{microseconds:.1f} us"
