"""What `profile` returns, and how it shows itself."""

from collections.abc import Sequence
from dataclasses import dataclass

from fusetrace.display import markup
from fusetrace.ir import words

_MOST_ROWS = 25
_LONGEST_NAME = 56


@dataclass(frozen=True)
class KernelProfile:
    """One of fusetrace's kernels, with all its launches in a call. A figure that could not be had is None."""

    name: str
    numbers: tuple[int, ...]
    """Its positions in `Lowered.kernels`. They tell apart the kernels that share a name."""
    launches: int
    """As counted on the GPU. Without times, a loop's body counts once."""
    bytes_per_launch: int
    """Its footprint in global memory, and the rows that it reads again."""
    floor_us: float
    """The time that a large copy takes to move the bytes of all its launches."""
    us: float | None
    """Of all its launches."""
    registers: int | None
    """Of one thread."""
    spill_bytes: int | None
    occupancy: float | None
    """The share of an SM's warps that its registers and shared memory leave room for."""
    place: str = ""
    """The user's line that stands for its work, with the module or the named scope around it."""

    @property
    def gigabytes_per_second(self) -> float | None:
        return self.launches * self.bytes_per_launch / self.us / 1000 if self.us else None

    @property
    def share_of_floor(self) -> float | None:
        """1 is the speed of a copy."""
        return self.floor_us / self.us if self.us else None


@dataclass(frozen=True)
class XlaWork:
    """A kernel, copy or fill that XLA launched, with all its launches in a call."""

    name: str
    launches: int
    us: float


@dataclass(frozen=True, repr=False)
class Profile:
    """One call of a function, kernel by kernel. Times are device times in µs, and None where nothing was timed."""

    function: str
    device: str
    kernels: tuple[KernelProfile, ...]
    """In program order."""
    library_calls: tuple[str, ...]
    """This and `fallbacks` are primitives, as in `Lowered`."""
    fallbacks: tuple[str, ...]
    xla_work: tuple[XlaWork, ...]
    """All else that ran in the call: libraries' kernels, fallbacks and XLA's copies. The slowest comes first."""
    jax_jit_work: tuple[XlaWork, ...]
    """All that ran under `jax.jit`."""
    us: float | None
    """Of `kernels` and `xla_work` together."""
    jax_jit_us: float | None
    floor_us: float
    """The time that a large copy takes to move the arguments and the results."""
    notes: tuple[str, ...]
    """What is missing, and why."""
    by_kind: tuple[tuple[str, float], ...] = ()
    """The time of each kind of our kernels, and of XLA's work. The slowest comes first."""

    @property
    def speedup(self) -> float | None:
        return self.jax_jit_us / self.us if self.us and self.jax_jit_us else None

    def __repr__(self) -> str:
        tables = (_as_text(rows) for rows in self._tables())
        return "\n\n".join(
            [markup.printable(self._title()), *tables, "\n".join(map(markup.printable, self._summary()))]
        )

    def _repr_html_(self) -> str:
        def as_html(rows: Sequence[Sequence[str]]) -> markup.Html:
            body = [
                markup.tag("tr", markup.code_cell(markup.tag("code", name)), (markup.tag("td.number", x) for x in rest))
                for name, *rest in rows[1:]
            ]
            return markup.table(rows[0], body)

        title, summary = markup.tag("p", markup.tag("strong", self._title())), self._summary()
        return str(markup.styled(title, map(as_html, self._tables()), (markup.tag("p", line) for line in summary)))

    def _title(self) -> str:
        return f"{self.function} on {self.device}"

    def _tables(self) -> list[list[Sequence[str]]]:
        """Each starts with its headings."""
        headings = ("fusetrace's kernels", "Launches", "Moves", "Floor µs", "µs", "GB/s", "Of floor", "Registers",
                    "Spills", "Occupancy", "At")  # fmt: skip
        kernels = list(self.kernels)
        if len(kernels) > _MOST_ROWS:
            kernels.sort(key=lambda kernel: -(kernel.us or kernel.floor_us))
        kinds = [(kind, f"{us:.1f}", f"{us / (self.us or 1):.0%}") for kind, us in self.by_kind]
        tables: list[list[Sequence[str]]] = [
            [("Kind of work", "µs", "Share"), *(kinds if len(kinds) > 1 else ())],
            [headings, *map(_kernel_row, kernels)],
            [("Run by XLA, not by fusetrace", "Launches", "µs"), *map(_xla_row, self.xla_work)],
            [("Under jax.jit", "Launches", "µs"), *map(_xla_row, self.jax_jit_work)],
        ]
        return [_cut(rows) for rows in tables if len(rows) > 1]

    def _summary(self) -> list[str]:
        lines = [
            f"{label}, which XLA runs: {', '.join(_times(names.count(name), name) for name in dict.fromkeys(names))}."
            for label, names in (("Library calls", self.library_calls), ("Fallbacks", self.fallbacks))
            if names
        ]
        if self.us and self.jax_jit_us:
            in_xla = sum(work.us for work in self.xla_work)
            lines.append(
                f"The call takes {self.us:.1f} µs{f', {in_xla:.1f} of them in XLA' if in_xla else ''}. "
                f"Under jax.jit it takes {self.jax_jit_us:.1f} µs, {self.speedup:.2f} times as long."
            )
        return [*lines, f"Copying the arguments and the results would take {self.floor_us:.1f} µs.", *self.notes]


def _times(count: int, name: str) -> str:
    return name if count == 1 else f"{count} x {name}"


def _figure(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _kernel_row(kernel: KernelProfile) -> Sequence[str]:
    return (
        f"{kernel.numbers[0]}: {kernel.name}",
        str(kernel.launches),
        words.size(kernel.launches * kernel.bytes_per_launch),
        _figure(kernel.floor_us, ".1f"),
        _figure(kernel.us, ".1f"),
        _figure(kernel.gigabytes_per_second, ".0f"),
        _figure(kernel.share_of_floor, ".0%"),
        _figure(kernel.registers, "d"),
        "-" if kernel.spill_bytes is None else words.size(kernel.spill_bytes),
        _figure(kernel.occupancy, ".0%"),
        markup.printable(kernel.place),
    )


def _xla_row(work: XlaWork) -> Sequence[str]:
    return words.shortened(markup.printable(work.name), _LONGEST_NAME), str(work.launches), _figure(work.us, ".1f")


def _cut(rows: list[Sequence[str]]) -> list[Sequence[str]]:
    if (rest := len(rows) - 1 - _MOST_ROWS) <= 0:
        return rows
    return [*rows[: 1 + _MOST_ROWS], (f"and {rest} quicker", *[""] * (len(rows[0]) - 1))]


def _as_text(rows: Sequence[Sequence[str]]) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([name.ljust(first), *map(str.rjust, rest, widths)]).rstrip() for name, *rest in rows)
