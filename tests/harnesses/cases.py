"""The harnesses of the installed JAX, as named functions with arguments."""

import collections
import functools
import sys
import zlib
from dataclasses import dataclass
from random import Random
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax import lax


@dataclass(frozen=True)
class Case:
    name: str
    harness: Any

    @property
    def group(self):
        """Usually the name of the primitive."""
        return self.harness.group_name

    def fn(self, *args):
        return self.harness.dyn_fun(*args)

    def reference(self, *args):
        """What results are held to if they differ from `jax.jit`'s. For any sort, that is a stable one."""
        if self.group != "sort":
            return self.fn(*args)
        params = self.harness.params
        return list(lax.sort(args, params["dimension"], is_stable=True, num_keys=params["num_keys"]))

    def make_args(self):
        """The same in every process and run."""
        return tuple(self.harness.dyn_args_maker(np.random.RandomState(zlib.crc32(self.name.encode()))))


@functools.cache
def all_cases():
    """From name to case, for every harness that JAX implements on this machine's device."""
    with mock.patch.object(sys, "argv", sys.argv[:1]):  # The import hands the command line to absl.
        from jax._src.internal_test_util.test_harnesses import all_harnesses

    cases, uses = {}, collections.Counter()
    # JAX defines some of them in the order of a set, which differs from one process to the next.
    for harness in sorted(all_harnesses, key=lambda harness: (harness.group_name, harness.fullname)):
        if harness.filter(jax.default_backend()):
            uses[harness.fullname] += 1
            name = harness.fullname + "'" * (uses[harness.fullname] - 1)
            cases[name] = Case(name, harness)
    return cases


def select(groups=(), per_group=None, sample=None, seed=0):
    """Cases of these groups or of all: at most `per_group` of each, and of those at most `sample`."""
    by_group = collections.defaultdict(list)
    for case in all_cases().values():
        by_group[case.group].append(case)
    if unknown := sorted(set(groups) - set(by_group)):
        raise ValueError(f"no group is named {', '.join(unknown)}; there are {', '.join(by_group)}")

    def at_most(count, cases):
        if count is None or count >= len(cases):
            return cases
        return [cases[position] for position in sorted(Random(seed).sample(range(len(cases)), count))]

    return at_most(sample, [case for group in groups or by_group for case in at_most(per_group, by_group[group])])
