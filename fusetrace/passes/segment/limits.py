"""The limits at which the segmenter refuses a merge without asking the planner.

The cost model judges one kernel at a time. These stand for what it cannot see: the time to compile, the memory that
lives between kernels, and what a merge does to the merges that could follow it.
"""

MOST_NODES = 300
"""In one kernel. NVIDIA's compiler and our own analyses take more than linear time in this."""
MOST_BUFFERS = 128
"""In one section. NVRTC takes 0.4 s for a sum of 150 arrays, and over 30 s for one of 600."""
MOST_REFUSALS = 6
"""How many merges a kernel tries in vain, besides those with its producers."""
MOST_CALLS_BETWEEN = 4
"""Merging across more library calls than this would keep buffers alive for too long."""
MOST_FAN = 6
"""A kernel with more producers or consumers than this is a hub, such as a gradient's norm. Merging it with just one
of them saves no launch, and makes all the others wait for that one."""
LEAST_SHARE = 1 / 8
"""Kernels are siblings if they share at least this much of what they read."""
MOST_SIZE_RATIO = 256
"""A kernel that reads this many times less than its sibling gains nothing by joining it, and may delay either."""
LEAST_MULTIPLY_ADDS = 1 << 26
"""A smaller matrix product stays XLA's. Fusing it would save about a launch, and cost a second of compiling."""
LEAST_CHAINED_MULTIPLY_ADDS = 1 << 20
"""Likewise for the first product of a chain in 16 bits, which saves several launches."""
