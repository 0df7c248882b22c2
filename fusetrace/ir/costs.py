"""The constants of the cost model. They are effective values for one kind of GPU, and not its hardware's own.

`python -m benchmarks fit` makes them from measured times. Each *penalty* is a share of a kernel's time, or of the
bandwidth that an access gets.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from fusetrace.ir.caching import HashedOnce


@dataclass(frozen=True, kw_only=True)
class MatmulCosts:
    """Those of matrix products. A *share* is of the hardware's peak at its highest clock, which long products lower."""

    smoothness: float = 3.75
    start_us: float = 2.56
    combine_us: float = 3.0
    """For the kernel that adds up partial results."""
    wgmma_share: float = 0.951
    mma_sync_share: float = 0.65
    shared_share: float = 1.24
    """Of the bandwidth of shared memory, where each warpgroup's reads are counted as if no other shared them."""
    bandwidth: float = 0.905
    """Of that of a large copy."""
    l2_bytes_per_cycle: float = 87.0
    """Into one SM."""
    load_latency_us: float = 0.51
    loader_latency_share: float = 1.27
    """A loader that computes waits longer than the copy engine, as its loads queue behind each other."""
    loader_slowdown: float = 1.29
    """How much longer a loader's instructions take than an epilogue's."""
    step_cycles: float = 28.3
    tile_cycles: float = 428.0
    handover_share: float = 0.699
    """How much of the time to store a tile's sums is not hidden behind the other warps' products."""
    promotion_penalty: float = 0.162
    """For adding the sums of fp8 products in float32."""
    lone_warp_cycles: float = 1.52
    """For each instruction of a warp."""
    issue_share: float = 0.87
    issue_drag: float = 0.0276
    """The cycles by which an instruction of the other teams delays the tensor cores."""
    loader_drag: float = 0.0406
    """The share of the lesser of a loader's time and that of the products that adds to the greater."""
    memory_drag: float = 0.176
    """The share of the time for memory traffic that adds to that of the products, however short it is."""

    # XLA's
    library_start_us: float = 2.3
    library_share: float = 0.755
    library_bandwidth: float = 0.95
    library_misaligned_share: float = 0.55
    """Of its usual speed, where the rows of an operand or the result are not multiples of 16 bytes."""
    library_prologue_share: float = 0.82
    """Of its usual speed, where it widens and scales an operand as it reads it."""
    library_widened_per_cycle: float = 10.8
    """The elements of such an operand that an SM gets through."""


@dataclass(frozen=True, kw_only=True)
class ChainCosts:
    """Those of chains of products. The shares are as for single products."""

    smoothness: float = 3.0
    start_us: float = 3.0
    bandwidth: float = 0.95
    lone_sm_speedup: float = 1.5
    wgmma_share: float = 0.85
    mma_sync_share: float = 0.5
    step_cycles: float = 400.0
    """The waits and the shuffles of a step, during which a warpgroup does nothing else."""
    drag: float = 0.3
    """The share of the work that could overlap the busiest unit's, and does not."""
    load_instructions: float = 5.0
    """For an element of a bias or a mask that cannot be loaded together with its neighbour."""
    tile_cycles: float = 1200.0
    store_cycles: float = 6.0
    """For each column of a tile's results."""


@dataclass(frozen=True, kw_only=True)
class LoopCosts:
    """Those of a loop as one kernel, and as XLA's. They are set by hand, and not fitted."""

    lone_cycles: float = 2.5
    """For each instruction of a warp that no other warp hides."""
    issued_per_cycle: float = 3.0
    near_cycles: float = 60.0
    """The wait for a group of loads from shared memory or L1."""
    far_cycles: float = 450.0
    """Likewise, from L2."""
    l2_bytes_per_cycle: float = 40.0
    """Into one SM."""
    cached_bytes: float = 150e3
    """A read-only array of this size stays in L1."""
    fold_cycles: float = 150.0
    block_barrier_cycles: float = 40.0
    grid_barrier_us: float = 1.1
    while_trips: float = 16.0
    """What is assumed where the number is not known."""

    # XLA's
    kernel_us: float = 2.4
    """The least time from one kernel's start to the next one's."""
    wait_us: float = 12.0
    """For the host to learn whether to go on, or which branch to take."""
    doubt: float = 1.15
    """A resident grid is chosen only if any other way should take this many times as long."""


@dataclass(frozen=True, kw_only=True)
class SortCosts:
    """Those of one pass of a sort. They are set by hand, and not fitted."""

    kernel_us: float = 1.5
    element_instructions: float = 12.0
    """To load, to store, and for the work before and after."""
    ordered_per_cycle: float = 64.0
    """The minima, maxima and selects of single threads that an SM does."""
    lone_cycles: float = 2.0
    """For each instruction of a warp that no other warp hides."""
    exchange_cycles: float = 90.0
    """The wait when elements change threads."""
    memory_cycles: float = 1500.0
    base_registers: float = 24.0
    registers_per_word: float = 1.25


@dataclass(frozen=True, kw_only=True, eq=False)
class Costs(HashedOnce):
    """The defaults are for Hopper."""

    # Throughput
    smoothness: float = 3.0
    """The power of the norm that blends a kernel's limits. An infinite one would give the greatest of them."""
    l2_speedup: float = 2.7
    """The bandwidth of L2, as a multiple of that of DRAM."""
    lone_sm_speedup: float = 2.6
    """How much more than its share of the bandwidth an SM gets while others are idle."""
    issued_per_cycle: float = 4.0
    block_dispatch_cycles: float = 33.0
    """An SM takes a new block no more often than this."""
    clustered_sms: float = 0.9
    """The share of SMs that large clusters can use. Some are left over in each part of the chip."""
    parts_per_us: float = 4e4
    """The partial results that one cluster combines."""

    # Latency
    launch_us: float = 1.1
    """The gap between two kernels."""
    kernel_start_us: float = 0.6
    first_fetch_us: float = 0.00047
    """For each instruction of a kernel, which is not in any cache at first."""
    block_start_us: float = 0.028
    memory_latency_us: float = 0.55
    loads_in_flight: float = 53.0
    """Beyond this many in a thread, the compiler waits for some before it issues the rest."""
    barrier_us: float = 0.018
    cluster_barrier_us: float = 1.0
    shared_read_us: float = 0.0044
    cycles_per_lone_instruction: float = 0.97
    """Where no other warp hides its latency."""

    # What each kind of schedule loses
    unoverlapped: float = 0.63
    """The share of the lesser of memory and instruction time that adds to the greater, where an SM has one block."""
    unoverlapped_prefetching: float = 0.057
    scalar_block_penalty: float = 0.042
    """For each doubling of a block without vectors, past 128 threads."""
    cluster_penalty: float = 0.056
    """For each doubling of a cluster, whose blocks all wait for the slowest."""
    partial_warp_penalty: float = 0.02
    ragged_barrier_penalty: float = 0.06
    """Where a row's warps load different amounts, and then wait for each other."""
    shared_row_penalty: float = 0.063
    """For keeping rows in shared memory."""
    sweep_penalty: float = 0.04
    """For each further run of the serial loop."""
    loop_penalty: float = 0.046
    few_warps_penalty: float = 0.018
    """For each halving of occupancy below a quarter."""
    rows_penalty: float = 0.0063
    """For each doubling of the rows that a thread holds."""
    shifted_rows_penalty: float = 0.06
    heavy_shift_penalty: float = 0.19
    """For each doubling of the registers past 64, with shifted rows."""
    heavy_tile_penalty: float = 0.083
    """Likewise, with staging."""
    code_size_penalty: float = 2.4e-06
    """For each unrolled instruction. It also keeps compile times short."""
    tail: float = 0.64
    """What a last wave that is nearly empty adds, as a share of one block's time."""
    idle_tail: float = 0.013
    """Likewise, as a share of one wave's."""

    # What each kind of access loses
    l2_safe: float = 0.27
    """A line is still in L2 if less than this share of L2 has moved since it was last read."""
    l2_hopeless: float = 0.93
    """It is gone if more than this has."""
    l1_miss_rate: float = 0.16
    """Of an array that fits in L1."""
    run_penalty_bytes: float = 3.1
    """What each separate run of memory costs in DRAM, on top of its own length."""
    partial_sector_bytes: float = 51.0
    """What a stored run costs on top of that, if it starts inside a sector."""
    ragged_column_bytes: float = 7.3
    """Likewise, for a run of a transposed load."""
    ragged_sectors: float = 0.71
    """The extra sectors that a run touches, on average, when it starts anywhere."""
    narrow_penalty: float = 0.016
    """For each further instruction that a vector's worth of bytes takes."""
    short_piece_penalty: float = 0.17
    """For each halving of a cache line that gives the pieces which a transposed access reads."""
    ragged_piece_penalty: float = 0.15
    """Likewise, for pieces that start anywhere."""
    short_copy_penalty: float = 0.21
    """Likewise, for the copy of a tile."""
    shifted_piece_penalty: float = 0.073
    """For storing short rows that are shifted to a vector boundary."""
    half_sector_penalty: float = 0.43
    """For storing pieces of less than a sector."""
    strided_store_penalty: float = 0.24
    """For each further store that a thread's vector takes."""
    interleaved_store_penalty: float = 0.3
    """For each further vector that a thread writes side by side."""
    scattered_waste: float = 2.0
    """The bytes that DRAM moves for each that is wanted, where no two threads are near each other."""
    atomic_waste: float = 4.0
    """The bytes that L2 moves for each that an atomic updates."""

    # Instructions of one thread
    setup_instructions: float = 8.0
    loop_instructions: float = 21.0
    shifted_row_instructions: float = 20.0
    request_instructions: float = 1.5
    """For each load or store."""
    division_instructions: float = 4.2
    """For each division in an address."""
    realign_instructions: float = 15.0
    copy_instructions: float = 10.0
    """For each tile."""

    # Registers of one thread, as ptxas is likely to count them
    base_registers: float = 12.0
    loaded_registers: float = 0.85
    """For each word that is loaded or kept."""
    prefetched_registers: float = 1.1
    state_registers: float = 1.4
    """For each word of a fold's states."""
    temporary_registers: float = 0.4
    """Times the square root of a step's instructions."""
    widened_registers: float = 0.5
    """For each word of narrow kept values. ptxas sees them unpacked twice, and keeps some wide copies."""
    rounded_off_blocks: float = 0.46
    """What an SM loses, on average, by holding only whole blocks."""

    matmul: MatmulCosts = MatmulCosts()
    chain: ChainCosts = ChainCosts()
    loop: LoopCosts = LoopCosts()
    sort: SortCosts = SortCosts()

    def __post_init__(self) -> None:
        for name, kind in (("matmul", MatmulCosts), ("chain", ChainCosts), ("loop", LoopCosts), ("sort", SortCosts)):
            if isinstance(given := getattr(self, name), Mapping):  # As `dataclasses.asdict` gives them.
                object.__setattr__(self, name, kind(**given))
