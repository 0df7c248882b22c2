"""The C for products on tensor cores."""

from collections.abc import Iterator

from fusetrace.ir.dtypes import F32
from fusetrace.ir.kernel.ops import DotOp
from fusetrace.ir.kernel.values import Value
from fusetrace.ir.tensor_cores import INSTRUCTION_BYTES

_PTX_TYPES = {"bf16": "bf16", "f16": "f16", "f32": "tf32", "f8e4m3fn": "e4m3", "f8e5m2": "e5m2", "i8": "s8", "u8": "u8"}


def operand_type(value: Value) -> str:
    assert value.tile is not None
    return f"Operand<{value.dtype}, {value.tile.lines}, {value.tile.depth}, {str(value.tile.is_transposed).lower()}>"


def dot_function(op: DotOp) -> str:
    strips, groups, *_ = (digit.var.extent for digit in op.result.layout.in_thread)
    shape = f"{strips}, {8 * groups}, {op.depth * op.operands[1].dtype.bits // 8}"
    return (
        f"warpgroup_dot<{_wgmma_name(op)}, {shape}>"
        if op.warpgroup_columns
        else f"warp_dot<mma_{op.operands[1].dtype}, {shape}>"
    )


def _wgmma_name(op: DotOp) -> str:
    return f"Wgmma_{op.operands[1].dtype}_{op.operands[2].dtype}_{op.warpgroup_columns}"


def define_wgmma(op: DotOp) -> Iterator[str]:
    """An asm statement has to name every register, so each width of the instruction gets a struct of its own."""
    sums, left, right = (value.dtype for value in op.operands)
    columns, count = op.warpgroup_columns, op.warpgroup_columns // 2
    shape = f"m64n{columns}k{8 * INSTRUCTION_BYTES // left.bits}"
    types = f"{'f32' if sums == F32 else 's32'}.{_PTX_TYPES[left.short]}.{_PTX_TYPES[right.short]}"
    # Floats take a sign for each operand, and 16-bit ones also whether it is transposed.
    immediates = ", 1, 1" * (sums == F32) + f", %{count + 3}, %{count + 4}" * (left.bits == 16)
    registers = ", ".join(f"%{number}" for number in range(count))
    outputs = ", ".join(f'"+{"f" if sums == F32 else "r"}"(sums[{number}])' for number in range(count))
    yield f"struct {_wgmma_name(op)} {{"
    yield f"  static constexpr int columns = {columns};"
    yield "  template <int LeftTransposed, int RightTransposed>"
    yield f"  static DEVICE void start({sums.register}* sums, Descriptor left, Descriptor right, int adds) {{"
    yield "#ifdef __CUDA_ARCH__"
    yield f'    asm volatile("{{ .reg .pred p; setp.ne.b32 p, %{count + 2}, 0; "'
    yield f'        "wgmma.mma_async.sync.aligned.{shape}.{types} "'
    yield f'        "{{{registers}}}, %{count}, %{count + 1}, p{immediates}; }}"'
    yield f"        : {outputs}"
    yield '        : "l"(left), "l"(right), "r"(adds), "n"(LeftTransposed), "n"(RightTransposed));'
    yield "#else"
    formats = f"fusetrace::Format::{left}, fusetrace::Format::{right}"
    yield "    fusetrace::start_wgmma(sums, left, right, adds,"
    yield f"        {{columns, {formats}, LeftTransposed, RightTransposed}});"
    yield "#endif"
    yield "  }"
    yield "};"
