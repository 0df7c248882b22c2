"""Ways to group a section's axes into tilings, and the vector that each group wants."""

import math
from collections.abc import Iterator

from fusetrace.ir.analyses import VECTOR_BITS, AccessPattern, Contiguity
from fusetrace.ir.index import Var
from fusetrace.ir.section import FoldValue, ScanValue, StoreParts
from fusetrace.passes.schedule.features import LARGE_TABLE_BYTES, CostFeatures, Groups, is_all_pairs

SHORT_RUN = 128
"""In elements."""
_FEW_PASSES = 4
_MANY_ROWS = 64
_L1_BYTES = 1 << 16
_HEAVY_SHARE = 5
"""An access is heavy if it moves at least this fraction (1/n) of what the largest does."""


def heavy_patterns(contiguity: Contiguity) -> list[AccessPattern]:
    """The accesses that decide the layout, largest first."""
    patterns = sorted(contiguity.patterns, key=lambda pattern: -pattern.footprint)
    return [pattern for pattern in patterns if pattern.footprint * _HEAVY_SHARE >= patterns[0].footprint]


def groupings(contiguity: Contiguity) -> Iterator[Groups]:
    """Innermost group first. Axes share a group only if every fold, and every store of parts, treats them alike."""
    for groups in _in_section_order(contiguity):
        yield groups
        if (reordered := _reusing_tables(contiguity, groups)) != groups:
            yield reordered
        if (reordered := _pairs_by_rows(contiguity, groups)) != groups:
            yield reordered
        yield from _sharing_a_factor(contiguity, groups)
    yield from _with_neighbours_inside(contiguity)


def _in_section_order(contiguity: Contiguity) -> Iterator[Groups]:
    section = contiguity.section
    spans = [value.axes for value in section.values if isinstance(value, FoldValue | StoreParts)]
    classes: dict[tuple[bool, ...], list[Var]] = {}
    for axis in reversed(section.axes):
        classes.setdefault(tuple(axis in span for span in spans), []).insert(0, axis)
    scans = {frozenset(scan.axes): scan.axes for _, scan in section.of_kind(ScanValue)}
    groups = tuple(scans.get(frozenset(axes), tuple(axes)) for axes in classes.values())
    yield groups

    # Accesses that run along different axes each get a group that ends in their own.
    fastest = list(dict.fromkeys(pattern.fastest for pattern in heavy_patterns(contiguity) if pattern.fastest))
    across = next((axis for axis in fastest if axis != section.axes[-1]), None)
    for number, group in enumerate(groups):
        if across in group[:-1] and group not in scans.values():
            cut = group.index(across) + 1
            yield (*groups[:number], group[cut:], group[:cut], *groups[number + 1 :])
            return
    # Rows: what is constant along the innermost axis, or across it, can then be loaded once.
    if groups and len(groups[0]) > 1 and groups[0] not in scans.values():
        yield (groups[0][-1:], groups[0][:-1], *groups[1:])
        # A table that is too large for L1 is reused from registers instead, along the axes that it ignores.
        outer = groups[0][:-1]
        for pattern in sorted(contiguity.patterns, key=lambda pattern: -pattern.footprint):
            ignored = tuple(axis for axis in outer if axis not in contiguity.broadcast.varies[pattern.value])
            if len(groups) == 1 and pattern.footprint > _L1_BYTES and 0 < len(ignored) < len(outer):
                yield groups[0][-1:], tuple(axis for axis in outer if axis not in ignored), ignored
                return


def _reusing_tables(contiguity: Contiguity, groups: Groups) -> Groups:
    """The outer groups with the axes that large tables ignore innermost, so that L2 still has what is read again."""
    section, varies = contiguity.section, contiguity.broadcast.varies
    tables = [pattern for pattern in contiguity.patterns if pattern.footprint > LARGE_TABLE_BYTES]
    folded = {axis for _, fold in section.of_kind(FoldValue) for axis in fold.axes}

    def ignoring(axis: Var) -> int:
        is_short_batch = axis == section.axes[0] and axis.extent <= _FEW_PASSES
        return -1 if is_short_batch else sum(axis not in varies[pattern.value] for pattern in tables)

    outer = (tuple(sorted(group, key=ignoring)) if folded.isdisjoint(group) else group for group in groups[1:])
    return (*groups[:1], *outer)


def _pairs_by_rows(contiguity: Contiguity, groups: Groups) -> Groups:
    """In work on all pairs, no array has all the axes, and so memory favours no order. The rows then go innermost.

    Only then can a sum across the rows loop over them, where it would otherwise leave a partial result for every few.
    """
    section, persistent = contiguity.section, contiguity.section.persistent_axes
    folded = {axis for _, fold in section.of_kind(FoldValue) for axis in fold.axes}
    if not is_all_pairs(contiguity) or not persistent or folded == persistent:
        return groups
    return tuple(sorted(groups, key=lambda group: (group[0] not in persistent, group[0] not in folded)))


def _sharing_a_factor(contiguity: Contiguity, groups: Groups) -> Iterator[Groups]:
    """A batch of matrix-vector products: a thread takes rows of one matrix, and so loads that one's vector once."""
    folded = {axis for _, fold in contiguity.section.of_kind(FoldValue) for axis in fold.axes}
    if len(groups) != 2 or folded != set(groups[0]):
        return
    for pattern in contiguity.patterns:
        varies = contiguity.broadcast.varies[pattern.value]
        ignored = tuple(axis for axis in groups[1] if axis not in varies)
        is_shared = math.prod(axis.extent for axis in ignored) >= _MANY_ROWS
        if groups[0][-1] in varies and is_shared and len(ignored) < len(groups[1]):
            yield groups[0], ignored, tuple(axis for axis in groups[1] if axis in varies)
            return


def _with_neighbours_inside(contiguity: Contiguity) -> Iterator[Groups]:
    """Where a reduction reads many short runs, threads may go on into the runs of the neighbouring results."""
    axes, folds = contiguity.section.axes, contiguity.section.of_kind(FoldValue)
    if len(axes) < 3 or axes[-1].extent > SHORT_RUN or contiguity.section.of_kind(ScanValue):
        return
    folded = {fold.axes for _, fold in folds}
    if len(folded) == 1 and axes[-1] in (own := folded.pop()) and axes[-2] not in own and len(own) > 1:
        outer = (tuple(axis for axis in axes[:-2] if (axis in own) == is_folded) for is_folded in (True, False))
        yield axes[-1:], axes[-2:-1], *filter(None, outer)


def natural_vector_widths(features: CostFeatures) -> list[int]:
    """For each group, the elements that fill a vector of its narrowest heavy access."""
    heavy = [features.summaries[pattern.value] for pattern in heavy_patterns(features.contiguity)]
    lanes = []
    for number, extent in enumerate(features.extents):
        widths = [
            VECTOR_BITS // summary.bits // _stride_factor(summary.step) for summary in heavy if summary.along == number
        ]
        count = max(1, min(max(widths), 2 * min(widths))) if widths else 1
        if any(each.is_store and each.bits < 8 and each.along == number for each in features.summaries.values()):
            count = max(count, 2)
        while count >= 2 * extent:
            count //= 2
        lanes.append(count)
    return lanes


def _stride_factor(step: int) -> int:
    return step if step in (2, 4) else 1
