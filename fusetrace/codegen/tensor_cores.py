"""The C for products on tensor cores."""

from collections.abc import Iterator

from fusetrace.ir.dtypes import F32
from fusetrace.ir.kernel.ops import DotOp
from fusetrace.ir.kernel.values import volume
from fusetrace.ir.tensor_cores import INSTRUCTION_BYTES, OperandTile

_PTX_TYPES = {"bf16": "bf16", "f16": "f16", "f32": "tf32", "f8e4m3fn": "e4m3", "f8e5m2": "e5m2", "i8": "s8", "u8": "u8"}


def operand_type(tile: OperandTile) -> str:
    return f"Operand<{tile.dtype}, {tile.lines}, {tile.depth}, {str(tile.is_transposed).lower()}>"


def dot_function(op: DotOp) -> str:
    columns, dtype = 2 * volume(op.result.layout.in_thread) // op.strips, op.operands[2].dtype
    shape = f"{op.strips}, {columns}, {op.depth * dtype.bits // 8}"
    return f"warpgroup_dot<{wgmma_name(op)}, {shape}>" if op.warpgroup_columns else f"warp_dot<mma_{dtype}, {shape}>"


def wgmma_name(op: DotOp) -> str:
    _, left, right = op.operands
    return f"Wgmma_{left.dtype if left.tile else 'registers'}_{right.dtype}_{op.warpgroup_columns}"


def define_wgmma(op: DotOp) -> Iterator[str]:
    """An asm statement has to name every register, so each width of the instruction gets a struct of its own."""
    sums, left, right = (value.dtype for value in op.operands)
    is_in_registers = op.operands[1].tile is None
    left = right if is_in_registers else left
    columns, count = op.warpgroup_columns, op.warpgroup_columns // 2
    shape = f"m64n{columns}k{8 * INSTRUCTION_BYTES // left.bits}"
    types = f"{'f32' if sums == F32 else 's32'}.{_PTX_TYPES[left.short]}.{_PTX_TYPES[right.short]}"
    if is_in_registers:
        left_type, left_inputs = "const unsigned*", ", ".join(f'"r"(left[{word}])' for word in range(4))
        left_text, transposes = f"{{{_numbered(count + 4, 4)}}}", _numbered(count + 3, 1)
    else:
        left_type, left_inputs = "Descriptor", '"l"(left)'
        left_text, transposes = _numbered(count + 4, 1), _numbered(count + 2, 2)
    # Floats take a sign for each operand, and tiles of 16-bit ones also whether they are transposed.
    immediates = ", 1, 1" * (sums == F32) + f", {transposes}" * (left.bits == 16)
    outputs = ", ".join(f'"+{"f" if sums == F32 else "r"}"(sums[{number}])' for number in range(count))
    yield f"struct {wgmma_name(op)} {{"
    yield f"  static constexpr int columns = {columns};"
    yield "  template <int LeftTransposed, int RightTransposed>"
    yield f"  static DEVICE void start({sums.register}* sums, {left_type} left, Descriptor right, int adds) {{"
    yield "#ifdef __CUDA_ARCH__"
    yield f'    asm volatile("{{ .reg .pred p; setp.ne.b32 p, %{count + 1}, 0; "'
    yield f'        "wgmma.mma_async.sync.aligned.{shape}.{types} "'
    yield f'        "{{{_numbered(0, count)}}}, {left_text}, %{count}, p{immediates}; }}"'
    yield f"        : {outputs}"
    yield f'        : "l"(right), "r"(adds), "n"(LeftTransposed), "n"(RightTransposed), {left_inputs});'
    yield "#else"
    formats = f"fusetrace::Format::{left}, fusetrace::Format::{right}"
    yield "    fusetrace::start_wgmma(sums, left, right, adds,"
    yield f"        {{columns, {formats}, LeftTransposed, RightTransposed}});"
    yield "#endif"
    yield "  }"
    yield "};"


def _numbered(first: int, count: int) -> str:
    return ", ".join(f"%{number}" for number in range(first, first + count))
