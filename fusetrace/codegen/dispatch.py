"""The body of a kernel: it finds the section that a block belongs to, and calls it with its buffers."""

from collections import Counter
from collections.abc import Sequence

from fusetrace.codegen.routine import parameters
from fusetrace.ir.kernel.routine import Routine

_MOST_SIZED_SEGMENTS = 4
"""A launch with more is an optimiser's step or the like. Its sizes never change, so they are in its text."""


class Dispatch:
    """Each routine serves a range of blocks, and within it one segment after another."""

    def __init__(
        self, routines: Sequence[Routine], first_output: int, shares_output: bool, is_reversible: bool
    ) -> None:
        """`routines` has one entry for each segment, and equal ones are neighbours."""
        self.sizes: list[int] = []
        """What the launch must pass."""
        self.lines = ["unsigned block = blockIdx.x;"]
        self._takes_sizes = len(routines) <= _MOST_SIZED_SEGMENTS
        self._threads = max(routine.grid.threads for routine in routines)
        self._next_input, self._next_output, self._shares_output = 0, first_output, shares_output

        copies = Counter(routines)
        for number, (routine, count) in enumerate(copies.items()):
            is_last = number == len(copies) - 1
            blocks = "" if is_last and count == 1 else self._blocks(routine)
            call = self._call(number, routine, count, blocks)
            if is_last:
                self.lines += call
            else:
                total = f"{count}*{blocks}" if count > 1 else blocks
                self.lines += [f"if (block < {total}) {{", *(f"  {line}" for line in call), "  return;", "}"]
                self.lines.append(f"block -= {total};")
        if is_reversible:
            self.lines.insert(1, f"if (buffers.sizes[{len(self.sizes)}]) block = gridDim.x - 1 - block;")
            self.sizes.append(0)

    def _number(self, value: int) -> str:
        if not self._takes_sizes:
            return str(value)
        self.sizes.append(value)
        return f"buffers.sizes[{len(self.sizes) - 1}]"

    def _blocks(self, routine: Routine) -> str:
        blocks = routine.grid.blocks
        return f"unsigned({self._number(blocks)})" if routine.grid.size and self._takes_sizes else str(blocks)

    def _call(self, number: int, routine: Routine, copies: int, blocks: str) -> list[str]:
        size, inputs, outputs = routine.grid.size, len(routine.inputs), len(routine.outputs)
        places = [(self._next_input + each, inputs) for each in range(inputs)]
        places += [(self._next_output + each, outputs) for each in range(outputs)]
        self._next_input += copies * inputs
        self._next_output += 0 if self._shares_output else copies * outputs

        threads = routine.grid.threads
        lines = [f"if (threadIdx.x >= {threads}) return;"] * (threads < self._threads)
        lines += [f"const unsigned segment = block / {blocks};"] * (copies > 1)
        numbers = [f"block % {blocks}" if copies > 1 else "block", *([self._number(size[1])] if size else [])]
        pointers = (
            f"({kind})buffers.at[{start}{f' + {stride}*segment' if copies > 1 else ''}]"
            for (kind, _), (start, stride) in zip(parameters(routine), places, strict=True)
        )
        *others, last = (*pointers, *["maps.at"] * bool(routine.tensor_maps))
        return [*lines, f"section{number}({', '.join(numbers)},", *(f"    {each}," for each in others), f"    {last});"]
