"""Segments, GPUs and schedules as plain data. Tuning files hold these, so their meaning must not change."""

import hashlib
from dataclasses import MISSING, fields
from typing import Any

from fusetrace.ir.schedule import PIECES, Schedule, Tiles, Tiling
from fusetrace.ir.section import Section
from fusetrace.ir.target import Target


def segment_key(section: Section) -> str:
    """A hash of what a segment computes and of its buffers, whatever its source lines are.

    It hashes the section's text, so a change to that text leaves saved winners unused. A test notices that.
    """
    buffers = (f"{buffer.name}: {buffer.dtype}[{buffer.size}]" for buffer in (*section.inputs, *section.outputs))
    return hashlib.sha256("\n".join([*buffers, str(section)]).encode()).hexdigest()[:32]


def gpu_key(target: Target) -> str:
    """Enough to tell models of GPU apart. It needs no GPU, so saved winners serve a `Target` too."""
    return f"{target.arch}, {target.sm_count} SMs, {target.bytes_per_us / 1000:.0f} GB/s"


def schedule_record(schedule: Schedule) -> dict[str, Any]:
    """Its fields, without those that have their default value. Axes go by name."""
    tilings = [{"axes": [axis.name for axis in each.axes]} | _changed_fields(each) for each in schedule.tilings]
    tiles = {"tiles": _changed_fields(schedule.tiles, and_required=True)} if schedule.tiles else {}
    return {"tilings": tilings} | _changed_fields(schedule) | tiles


def _changed_fields(value: Schedule | Tiling | Tiles, *, and_required: bool = False) -> dict[str, Any]:
    found = (
        (field, getattr(value, field.name)) for field in fields(value) if and_required or field.default is not MISSING
    )
    return {
        field.name: list(held) if isinstance(held, tuple) else held for field, held in found if held != field.default
    }


def schedule_from(record: Any, section: Section) -> Schedule:
    """The inverse of `schedule_record`. A malformed record raises `ValueError`; the result may still be illegal."""
    axes = {axis.name: axis for axis in section.axes}
    try:
        tilings = tuple(
            Tiling(**each | {"axes": tuple(axes[name] for name in each["axes"])}) for each in record["tilings"]
        )
        tiles = Tiles(**_with_tuples(record["tiles"])) if "tiles" in record else None
        schedule = Schedule(**_with_tuples(record) | {"tilings": tilings, "tiles": tiles})
        numbers = [*schedule.kept, *schedule.staged, *(getattr(each, piece) for each in tilings for piece in PIECES)]
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"it is not a schedule of this segment ({type(error).__name__}: {error})") from None
    numbers += [] if schedule.align_to is None else [schedule.align_to]
    flags = (schedule.keep_in_shared, schedule.prefetch)
    if any(type(number) is not int for number in numbers) or any(type(flag) is not bool for flag in flags):
        raise ValueError("one of its fields has the wrong type")
    return schedule


def _with_tuples(record: Any) -> Any:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in record.items()}
