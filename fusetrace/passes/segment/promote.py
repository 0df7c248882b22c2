"""Nodes that should first get a kernel of their own. A later merge undoes that wherever it does not pay."""

from collections.abc import Callable, Sequence

from fusetrace.ir.nodes import Concat, Constant, Gather, Iota, Map, Pad, View
from fusetrace.ir.ops import OPS
from fusetrace.passes.segment.subgraphs import Costing

_WORTH_SHARING = 16
"""Instructions, counting a load as `_LOAD_COST`."""
_LOAD_COST = 4
_EXPANSION = 8
_SHIFTED_COPIES = 3
_FEW_PIECES = 8


def fresh_nodes(costing: Costing, roots: Sequence[int], is_known: Callable[[int], bool]) -> list[int]:
    """In order, the nodes behind the roots that no kernel computes yet."""
    found: set[int] = set()
    pending = [operand for root in roots for operand in costing.reads(root)]
    while pending:
        node_id = pending.pop()
        if node_id not in found and not is_known(node_id):
            found.add(node_id)
            pending.extend(costing.reads(node_id))
    return sorted(found, key=costing.order.__getitem__)


def too_deep(costing: Costing, fresh: Sequence[int], limit: int) -> list[int]:
    """Nodes that cut the fresh ones into pieces of about `limit` nodes. With a limit of 0, all of them."""
    behind: dict[int, int] = {}
    promoted = []
    for number, node_id in enumerate(fresh):
        members = 1 << number
        for operand in costing.reads(node_id):
            members |= behind.get(operand, 0)
        node = costing.nodes[node_id]
        is_free = isinstance(node, Constant | Iota) or (isinstance(node, View) and limit > 0)
        if members.bit_count() >= limit and not is_free:
            promoted.append(node_id)
        else:
            behind[node_id] = members
    return promoted


def most_repeated(costing: Costing, roots: Sequence[int], fresh: Sequence[int]) -> list[int]:
    """The last costly nodes that would be computed many times over: broadcast widely, or read at several shifts.

    A concatenation of many pieces counts too, since each of its elements would be computed from all of them.
    """
    costs: dict[int, int] = {}
    constants: set[int] = set()  # NVRTC computes these.
    for node_id in fresh:
        node = costing.nodes[node_id]
        if isinstance(node, Constant | Map | View) and constants.issuperset(node.operands):
            constants.add(node_id)
        own = OPS[node.op].cost if isinstance(node, Map) and node_id not in constants else 0
        costs[node_id] = own + sum(costs.get(operand, _LOAD_COST) for operand in set(node.operands))

    routes: dict[int, set[int]] = {root: {root} for root in roots}
    widest = {root: max(costing.nodes[each].size for each in (root, *costing.reads(root))) for root in roots}
    promoted = []
    for node_id in (*roots, *reversed(fresh)):
        node = costing.nodes[node_id]
        if node_id not in routes:
            continue
        is_repeated = len(routes[node_id]) >= _SHIFTED_COPIES or widest[node_id] >= _EXPANSION * node.size
        is_costly = isinstance(node, Map | Gather) and is_repeated and costs.get(node_id, 0) > _WORTH_SHARING
        if node_id not in roots and (is_costly or (isinstance(node, Concat) and len(node.operands) > _FEW_PIECES)):
            promoted.append(node_id)
            continue
        moves = isinstance(node, View | Pad | Concat | Gather)
        onward = (
            {hash((node_id, route)) for route in sorted(routes[node_id])[:_SHIFTED_COPIES]}
            if moves
            else routes[node_id]
        )
        for operand in costing.reads(node_id):
            routes.setdefault(operand, set()).update(onward)
            reach = (
                widest[node_id] * costing.nodes[operand].size // node.size
                if isinstance(node, Concat)
                else widest[node_id]
            )
            widest[operand] = max(widest.get(operand, 0), reach)
    return promoted[::-1]
