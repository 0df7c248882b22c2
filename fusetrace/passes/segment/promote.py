"""Finds the nodes that should start with a kernel of their own. A later merge undoes that wherever it does not pay."""

from collections.abc import Callable, Sequence

from fusetrace.ir.nodes import Concat, Constant, Gather, Iota, Map, Node, Pad, View
from fusetrace.ir.ops import OPS
from fusetrace.passes.recomputation import LOAD_INSTRUCTIONS, Wait, budget
from fusetrace.passes.segment.subgraphs import Subgraphs

_EXPANSION = 8
_SHIFTED_COPIES = 3
_FEW_PIECES = 8


def fresh_nodes(subgraphs: Subgraphs, roots: Sequence[int], is_known: Callable[[int], bool]) -> list[int]:
    """In order, the nodes behind the roots that no kernel computes yet."""
    found: set[int] = set()
    pending = [operand for root in roots for operand in subgraphs.reads(root)]
    while pending:
        node_id = pending.pop()
        if node_id not in found and not is_known(node_id):
            found.add(node_id)
            pending.extend(subgraphs.reads(node_id))
    return sorted(found, key=subgraphs.order.__getitem__)


def too_deep(subgraphs: Subgraphs, fresh: Sequence[int], limit: int) -> list[int]:
    """Nodes that cut the fresh ones into pieces of about `limit` nodes. With a limit of 0, all of them."""
    behind: dict[int, int] = {}
    promoted = []
    for number, node_id in enumerate(fresh):
        members = 1 << number
        for operand in subgraphs.reads(node_id):
            members |= behind.get(operand, 0)
        node = subgraphs.nodes[node_id]
        is_free = isinstance(node, Constant | Iota) or (isinstance(node, View) and limit > 0)
        if members.bit_count() >= limit and not is_free:
            promoted.append(node_id)
        else:
            behind[node_id] = members
    return promoted


def most_repeated(subgraphs: Subgraphs, roots: Sequence[int], fresh: Sequence[int]) -> list[int]:
    """The last costly nodes that would be computed many times over: broadcast widely, or read at several shifts.

    A concatenation of many pieces counts too, since each of its elements would be computed from all of them.
    """
    costs: dict[int, float] = {}
    constants: set[int] = set()  # NVRTC computes these.
    for node_id in fresh:
        node = subgraphs.nodes[node_id]
        if isinstance(node, Constant | Map | View) and constants.issuperset(node.operands):
            constants.add(node_id)
        own = OPS[node.op].cost if isinstance(node, Map) and node_id not in constants else 0
        costs[node_id] = own + sum(costs.get(operand, LOAD_INSTRUCTIONS) for operand in set(node.operands))
        if _is_broadcast_beyond_l2(subgraphs, node):
            # Better that its small operand is stored than a large user of it. Each load then serves several elements.
            costs[node_id] = min(costs[node_id], LOAD_INSTRUCTIONS / _EXPANSION)

    routes: dict[int, set[int]] = {root: {root} for root in roots}
    widest = {root: max(subgraphs.nodes[each].size for each in (root, *subgraphs.reads(root))) for root in roots}
    promoted, affordable = [], budget(Wait.FOR_MANY_READS, subgraphs.target)
    for node_id in (*roots, *reversed(fresh)):
        node = subgraphs.nodes[node_id]
        if node_id not in routes:
            continue
        is_repeated = len(routes[node_id]) >= _SHIFTED_COPIES or widest[node_id] >= _EXPANSION * node.size
        is_costly = isinstance(node, Map | Gather) and is_repeated and costs.get(node_id, 0) > affordable
        if node_id not in roots and (is_costly or (isinstance(node, Concat) and len(node.operands) > _FEW_PIECES)):
            promoted.append(node_id)
            continue
        moves = isinstance(node, View | Pad | Concat | Gather)
        onward = (
            {hash((node_id, route)) for route in sorted(routes[node_id])[:_SHIFTED_COPIES]}
            if moves
            else routes[node_id]
        )
        for operand in subgraphs.reads(node_id):
            routes.setdefault(operand, set()).update(onward)
            reach = (
                widest[node_id] * subgraphs.nodes[operand].size // node.size
                if isinstance(node, Concat)
                else widest[node_id]
            )
            widest[operand] = max(widest.get(operand, 0), reach)
    return promoted[::-1]


def _is_broadcast_beyond_l2(subgraphs: Subgraphs, node: Node) -> bool:
    is_wide = isinstance(node, View) and node.size >= _EXPANSION * subgraphs.nodes[node.operands[0]].size
    return is_wide and node.nbytes > subgraphs.target.l2_bytes
