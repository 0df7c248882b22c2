"""The counts of a run."""

import collections

from tests.harnesses.judge import FAILING, PASSING

MOST_GROUPS_WITH_FALLBACK = 0.02
"""The share of the groups that a full run must stay below."""


def groups_with_fallback(outcomes):
    """The groups that contain a fallback, and all groups."""
    ran = [outcome for outcome in outcomes if outcome.route]
    return sorted({outcome.group for outcome in ran if outcome.fallbacks}), {outcome.group for outcome in ran}


def report(outcomes):
    verdicts = collections.Counter(outcome.verdict for outcome in outcomes)
    matched = [outcome for outcome in outcomes if outcome.verdict in PASSING]
    compiled = [outcome for outcome in matched if outcome.route == "compiled"]
    fallen = [outcome for outcome in matched if outcome.route == "fallback"]
    rows = {
        "cases": len(outcomes),
        "matched": len(matched),
        "  bit for bit": verdicts["identical"],
        "  within the accuracy promise": verdicts["accurate"],
        "matched, and compiled by us": len(compiled),
        "  with no kernel left to run": sum(not outcome.kernels for outcome in compiled),
        "matched, with a library call": sum(outcome.route == "library" for outcome in matched),
        "matched, with a fallback": len(fallen),
        "refused by JAX itself": verdicts["refused"],
        "failed": sum(verdicts[verdict] for verdict in FAILING),
    }
    lines = [f"{count:6}  {label}" for label, count in rows.items()]
    with_fallback, groups = groups_with_fallback(outcomes)
    if groups:
        lines.append(
            f"{len(with_fallback)} of {len(groups)} groups ({len(with_fallback) / len(groups):.1%}) "
            f"contain a fallback: {', '.join(with_fallback) or 'none'}"
        )
    return "\n".join(lines)
