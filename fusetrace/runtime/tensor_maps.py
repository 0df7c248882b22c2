"""Encodes a kernel's tensor maps. Each holds the address of a buffer, so every launch has to put that in."""

import ctypes
from collections.abc import Sequence
from typing import Any

from fusetrace.errors import KernelError
from fusetrace.ir.index import round_up
from fusetrace.ir.tensor_cores import TensorMap

MAP_BYTES = 128
_ALIGNMENT = 64
_ANY_ADDRESS = 1 << 20


class TensorMaps:
    def __init__(self, api: Any, maps: Sequence[TensorMap]) -> None:
        """`api` is `cuda.bindings.driver`. A context must be current."""
        self._api = api
        self.places = [(each.buffer, each.offset * each.dtype.bits // 8) for each in maps]
        """The buffer of each, and its offset in bytes."""
        self.encoded = b"".join(map(self._encode, maps))
        """With addresses that mean nothing."""

    def at(self, addresses: Sequence[int]) -> tuple[int, object]:
        """The address of a copy of the maps for these buffers, and the object that keeps that copy alive."""
        memory = ctypes.create_string_buffer(len(self.encoded) + _ALIGNMENT)
        start = round_up(ctypes.addressof(memory), _ALIGNMENT)
        ctypes.memmove(start, self.encoded, len(self.encoded))
        for number, (buffer, offset) in enumerate(self.places):
            own = self._api.CUtensorMap(_ptr=start + number * MAP_BYTES)
            _check("cuTensorMapReplaceAddress", *self._api.cuTensorMapReplaceAddress(own, addresses[buffer] + offset))
        return start, memory

    def _encode(self, tensor_map: TensorMap) -> bytes:
        api, size = self._api, tensor_map.dtype.bits // 8
        rank, data_type = len(tensor_map.extents), {1: "UINT8", 2: "UINT16", 4: "TFLOAT32"}[size]
        status, encoded = api.cuTensorMapEncodeTiled(
            getattr(api.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{data_type}"),
            rank,
            _ANY_ADDRESS,
            [api.cuuint64_t(extent) for extent in tensor_map.extents],
            [api.cuuint64_t(stride * size) for stride in tensor_map.strides[1:]],
            [api.cuuint32_t(length) for length in (*tensor_map.box, *[1] * (rank - 2))],
            [api.cuuint32_t(1)] * rank,
            api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            api.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        _check("cuTensorMapEncodeTiled", status)
        return ctypes.string_at(encoded.getPtr(), MAP_BYTES)


def _check(function: str, status: Any) -> None:
    if status != 0:
        raise KernelError(f"{function} failed with {status.name}")
