"""The GPU that a program is compiled for."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral, Real

from fusetrace.ir.costs import Costs

WARP = 32
MOST_BLOCKS = 2**31 - 1
"""In a grid."""
KIB = 1024
MIB = KIB * KIB

_WITHOUT_CLUSTERS = ("sm_80", "sm_86", "sm_87", "sm_88", "sm_89")
_BLOCKS_PER_SM = {86: 16, 87: 16, 88: 16, 89: 24, 101: 24, 110: 24, 120: 24, 121: 24}
"""By architecture, where it is not 32. The figures are those of CUDA's occupancy calculator."""


@dataclass(frozen=True, kw_only=True)
class Target:
    """What the passes may know about a GPU. The defaults describe an H100 SXM."""

    arch: str = "sm_90"
    sm_count: int = 132
    threads_per_sm: int = 2048
    threads_per_block: int = 1024
    registers_per_sm: int = 65536
    shared_bytes_per_block: int = 227 * KIB
    cluster_size: int = 8
    """The most blocks in a thread-block cluster; 1 on a GPU without clusters."""
    l2_bytes: int = 50 * MIB
    bytes_per_us: float = 3.04e6
    """The bandwidth of a large copy, counting reads and writes."""
    cycles_per_us: float = 1980.0
    buffers_per_launch: int = 4000
    """Pointers that fit in a kernel's parameters."""
    warpgroup_products: bool = True
    """On sm_90, matrix products use `wgmma` and TMA. No other GPU can run those, not even a later one."""
    costs: Costs = field(default=Costs(), repr=False)
    """The cost model's constants."""

    def __post_init__(self) -> None:
        for each in fields(self):
            value, kind = getattr(self, each.name), Integral if each.type is int else Real
            if each.type in (int, float) and not (isinstance(value, kind) and 0 < float(value) < math.inf):
                what = "integer" if kind is Integral else "number"
                raise ValueError(f"a Target's {each.name} must be a positive {what}, not {value!r}")
        if isinstance(self.costs, Mapping):  # As `dataclasses.asdict` gives them.
            object.__setattr__(self, "costs", Costs(**self.costs))
        if not isinstance(self.costs, Costs):
            raise TypeError(f"a Target's costs must be those of another Target, not {self.costs!r}")
        if self.arch in _WITHOUT_CLUSTERS and self.cluster_size > 1:
            raise ValueError(f"{self.arch} has no clusters: give cluster_size=1, or start from Target.named('sm_80')")

    @staticmethod
    def named(arch: str) -> "Target":
        """The data-centre GPU of an architecture: an A100, an L40S, an H100 SXM, a B200 or an RTX PRO 6000."""
        for target in _TARGETS:
            if target.arch == arch:
                return target
        known = ", ".join(repr(target.arch) for target in _TARGETS)
        raise ValueError(f"unknown target {arch!r}: use one of {known}, or pass a fusetrace.Target")


_TARGETS = (
    Target(arch="sm_80", sm_count=108, shared_bytes_per_block=163 * KIB, cluster_size=1, l2_bytes=40 * MIB,
           bytes_per_us=1.75e6, cycles_per_us=1410.0),
    Target(arch="sm_89", sm_count=142, threads_per_sm=1536, shared_bytes_per_block=99 * KIB, cluster_size=1,
           l2_bytes=96 * MIB, bytes_per_us=0.75e6, cycles_per_us=2520.0),
    Target(),
    Target(arch="sm_100", sm_count=148, l2_bytes=126 * MIB, bytes_per_us=6.8e6, cycles_per_us=1965.0),
    Target(arch="sm_120", sm_count=188, threads_per_sm=1536, shared_bytes_per_block=99 * KIB, l2_bytes=128 * MIB,
           bytes_per_us=1.5e6, cycles_per_us=2430.0),
)  # fmt: skip


def resolve_target(target: Target | str) -> Target:
    if isinstance(target, str):
        return Target.named(target)
    if isinstance(target, Target):
        return target
    raise TypeError(f"target must be a fusetrace.Target or a name such as 'sm_90', not {target!r}")


@functools.cache
def arch_number(arch: str) -> int:
    """90 for "sm_90" or "sm_90a"."""
    return int("".join(filter(str.isdigit, arch)) or 0)


def has_wgmma(target: Target) -> bool:
    return target.warpgroup_products and arch_number(target.arch) == 90


def most_blocks_per_sm(target: Target) -> int:
    return _BLOCKS_PER_SM.get(arch_number(target.arch), 32)


def constructor_text(target: Target) -> str:
    """The Python expression for it, with the fields that are not at their default."""
    changed = (each.name for each in fields(Target) if each.repr and getattr(target, each.name) != each.default)
    return f"Target({', '.join(f'{name}={getattr(target, name)!a}' for name in changed)})"
