"""Roundabout ways to write an update of part of an array, each rewritten as one scatter into the array itself."""

from collections.abc import Sequence
from dataclasses import replace

from fusetrace.ir.builder import Builder
from fusetrace.ir.index import Index, Var, flatten, of, unflatten, variable
from fusetrace.ir.nodes import (
    Constant,
    Gather,
    Graph,
    Input,
    Map,
    Node,
    Result,
    Scatter,
    Shape,
    View,
    axis_vars,
    position_var,
    upstream,
)
from fusetrace.passes.simplify import rewrite
from fusetrace.passes.simplify.rewriting import with_replacements
from fusetrace.passes.simplify.shapes import behind_reshape, only_axes, varying_axes


def fold_reshapes(graph: Graph) -> Graph:
    """`x.reshape(s).at[i].set(v).reshape(x.shape)` addresses `x` directly."""
    moved: set[int] = set()
    for node_id, node in enumerate(graph.nodes):
        chain = [behind_reshape(graph.nodes, node_id)]
        while chain[0] != node_id and isinstance(graph[chain[-1]], Scatter):
            chain.append(graph[chain[-1]].operands[0])
        array = graph[behind_reshape(graph.nodes, chain[-1])]
        if array.shape == node.shape and isinstance(array, Input | Result | Scatter):
            moved.update(chain[:-1])

    def rule(builder: Builder, old_id: int, node: Node) -> int:
        if old_id not in moved or not isinstance(node, Scatter):
            return builder.add(node)
        array = behind_reshape(builder.nodes, node.operands[0])
        shape = builder[array].shape
        index = unflatten(flatten(node.index, node.shape), shape)
        updated = builder.add(replace(node, shape=shape, operands=(array, *node.operands[1:]), index=index))
        return builder.reshape(updated, node.shape)

    return rewrite(graph, rule) if moved else graph


def fold_masks(graph: Graph) -> Graph:
    """`where(mask, x.at[i].set(v), x)`, as under `vmap`, skips the updates where the mask is false."""
    users = graph.users()

    def rule(builder: Builder, old_id: int, node: Node) -> int:
        if not (isinstance(node, Map) and node.op == "select"):
            return builder.add(node)
        mask, *choices = node.operands
        for side, old_choice in enumerate(graph[old_id].operands[1:]):
            scatter = builder[choices[side]]
            is_lone = len(users[old_choice]) == 1 and old_choice not in graph.outputs
            if is_lone and isinstance(scatter, Scatter) and scatter.operands[0] == choices[1 - side]:
                target, updates, valid, *positions = scatter.operands
                taken = _read_like(builder, scatter, builder.map("not", mask) if side else mask)
                return builder.add(
                    replace(scatter, operands=(target, updates, builder.map("and", valid, taken), *positions))
                )
        return builder.add(node)

    return rewrite(graph, rule)


def _read_like(builder: Builder, scatter: Scatter, array: int) -> int:
    """The elements of an array, of the target's shape, at the places that the scatter writes."""
    axes = sorted(varying_axes(builder[array]))
    index = tuple(scatter.index[axis] for axis in axes)
    narrow, shape = only_axes(builder, array, axes), builder[scatter.operands[1]].shape
    if all(each.variables <= set(axis_vars(shape)) for each in index):
        return builder.view(narrow, shape, index)
    operands = (narrow, *scatter.operands[3:])
    return builder.add(
        Gather(shape=shape, dtype=builder[array].dtype, operands=operands, index=index, limits=scatter.limits)
    )


def fold_nested_updates(graph: Graph) -> Graph:
    """`x.at[layer].set(x[layer].at[i].set(v))` writes only `v`. The new layer is then read from the new `x`."""
    builder = Builder()
    builder.nodes = list(graph.nodes)
    replacements: dict[int, int] = {}
    for outer_id, outer in enumerate(graph.nodes):
        if not isinstance(outer, Scatter) or (inner_id := _update_of_same_window(graph, outer)) is None:
            continue
        inner = graph[inner_id]
        assert isinstance(inner, Scatter)
        builder.source = inner.source
        replacements[outer_id] = _composed(builder, outer, inner)
        # If the outer update may be dropped, the new layer may exist nowhere but in the inner one's result.
        if isinstance(valid := graph[outer.operands[2]], Constant) and valid.value:
            layer = Gather(
                shape=valid.shape, dtype=outer.dtype, operands=(replacements[outer_id], *outer.operands[3:]),
                index=outer.index, limits=outer.limits,
            )  # fmt: skip
            replacements[inner_id] = builder.reshape(builder.add(layer), inner.shape)
    return with_replacements(builder.graph(graph.outputs), replacements) if replacements else graph


def _update_of_same_window(graph: Graph, outer: Scatter) -> int | None:
    """The scatter that makes `outer`'s updates, if its target is the very window that `outer` writes."""
    array, updates, valid, *starts = outer.operands
    inner_id = behind_reshape(graph.nodes, updates)
    inner = graph[inner_id]
    is_one_window = not any(varying_axes(graph[each]) for each in (valid, *starts))
    if not (isinstance(inner, Scatter) and outer.combiner is None and outer.unique and is_one_window):
        return None
    place = variable("n", inner.size)
    read, at = graph[inner.operands[0]], unflatten(place, inner.shape)
    if isinstance(read, View) and read.operands[0] != array:
        at = _substituted(read.index, read.shape, at)
        read = graph[read.operands[0]]
    if not (isinstance(read, View | Gather) and array == read.operands[0]):
        return None
    read_starts = read.operands[1:]
    if any(varying_axes(graph[each]) for each in read_starts) or inner_id in upstream(graph.nodes, [valid]):
        return None
    written = _substituted(outer.index, graph[updates].shape, unflatten(place, graph[updates].shape))
    addresses = (
        flatten(_substituted(read.index, read.shape, at), outer.shape).substitute(_named(graph, read, read_starts)),
        flatten(written, outer.shape).substitute(_named(graph, outer, starts)),
    )
    return inner_id if addresses[0] == addresses[1] else None


def _substituted(index: Sequence[Index], shape: Shape, at: Sequence[Index]) -> tuple[Index, ...]:
    return tuple(each.substitute(dict(zip(axis_vars(shape), at, strict=True))) for each in index)


def _named(graph: Graph, access: View | Gather | Scatter, starts: Sequence[int]) -> dict[Var, Index]:
    """Its positions, each named after the scalar that it is a broadcast of."""
    names = {}
    for number, (start, limit) in enumerate(zip(starts, getattr(access, "limits", ()), strict=True)):
        node = graph[start]
        scalar = (node.operands[0], node.index) if isinstance(node, View) else (start, ())
        names[position_var(number, limit)] = variable(str(scalar), limit)
    return names


def _composed(builder: Builder, outer: Scatter, inner: Scatter) -> int:
    array, window, is_kept, *starts = outer.operands
    _, updates, valid, *positions = inner.operands
    window_shape = builder[window].shape
    values = dict(zip(axis_vars(window_shape), unflatten(flatten(inner.index, inner.shape), window_shape), strict=True))
    for number, limit in enumerate(outer.limits):
        values[position_var(number, limit)] = of(position_var(len(positions) + number, limit))
    is_kept, *starts = (
        builder.broadcast(only_axes(builder, each, ()), builder[updates].shape, ()) for each in (is_kept, *starts)
    )
    operands = (array, updates, builder.map("and", valid, is_kept), *positions, *starts)
    index = tuple(each.substitute(values) for each in outer.index)
    return builder.add(
        replace(inner, shape=outer.shape, operands=operands, index=index, limits=inner.limits + outer.limits)
    )
