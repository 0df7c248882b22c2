"""Winners that the first release saved still apply, although the arithmetic in their keys is now spelt otherwise."""

import json
from pathlib import Path

import pytest

import fusetrace as ft
from fusetrace.tuning import autotuner
from fusetrace.tuning.records import schedule_record
from tests.tuning.first_release_programs import PROGRAMS

pytestmark = pytest.mark.filterwarnings("error:fusetrace autotuning")

PATH = Path(__file__).with_name("tuning_v1_arithmetic.json")
SAVED = {entry["about"]: entry["schedule"] for entry in json.loads(PATH.read_text())["entries"]}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_saved_winner_gives_its_schedule(name, monkeypatch):
    monkeypatch.setattr(autotuner, "timer_for", lambda backend, target: None)
    fn, *args = PROGRAMS[name]
    (segment,) = ft.jit(fn, autotune=PATH).lower(*args, target="sm_90").stages["autotune"].segments()
    record = schedule_record(segment.work.schedule)
    assert segment.work.is_fixed and record["tilings"] == SAVED[name]["tilings"]
    assert record.keys() == SAVED[name].keys()
