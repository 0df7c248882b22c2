"""How the consumers' threads hold a tile. Tensor cores fix that."""

from fusetrace.ir.index import Index, Var, of
from fusetrace.ir.kernel.values import Digit, Layout, Level, point_number
from fusetrace.ir.target import WARP
from fusetrace.passes.chains.geometry import WARP_ROWS

ROW, PAIR = Digit(Var("row", 8), Level.THREAD, 4), Digit(Var("pair", 4), Level.THREAD)
HALF, ELEMENT = Digit(Var("half", 2), Level.REGISTER), Digit(Var("element", 2), Level.VECTOR)


class Layouts:
    def __init__(self, warps: int) -> None:
        self.warp = Digit(Var("warp_row", warps), Level.THREAD, WARP)
        self.threads = self.warp, ROW, PAIR
        self.rows = Layout((*self.threads, HALF))
        """One value for each of a thread's two rows."""
        self.row = of(self.warp.var) * WARP_ROWS + of(HALF.var) * 8 + of(ROW.var)

    def sums(self, width: int) -> Layout:
        """Groups of 8 columns are counted in runs of four, where they can be, so that a run can be stored at once."""
        run = 4 if width % 32 == 0 else 1
        groups = Digit(Var("run", width // 8 // run), Level.REGISTER), Digit(Var("group", run), Level.REGISTER)
        return Layout((*self.threads, *groups, HALF, ELEMENT))


def column_in(layout: Layout) -> Index:
    return point_number(layout.in_thread[:2]) * 8 + of(PAIR.var) * 2 + of(ELEMENT.var)
