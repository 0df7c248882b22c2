"""The file of winners loses nothing, whoever else writes it and whatever it holds."""

import json
import subprocess
import sys

import pytest

from fusetrace.tuning.store import TuningFile

pytestmark = pytest.mark.filterwarnings("error:fusetrace autotuning")

KEY = {"gpu": "a GPU", "segment": "abc", "threads": None}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tuning.json"


def test_entries_are_found_by_their_whole_key_from_the_newest(path):
    for entry in (KEY | {"us": 1}, KEY | {"gpu": "another"}, KEY | {"threads": 64}, KEY | {"us": 2, "about": '"\n'}):
        TuningFile(path).add(entry)
    assert [entry["us"] for entry in TuningFile(path).find(KEY)] == [2, 1]


def test_a_newer_file_is_left_as_it_is(path):
    path.write_text(text := json.dumps({"format": "fusetrace-tuning", "version": 2, "entries": [KEY | {"version": 1}]}))
    with pytest.warns(RuntimeWarning, match="is ignored: it has version 2"):
        file = TuningFile(path)
    with pytest.warns(RuntimeWarning, match="cannot be saved"):
        file.add(KEY)
    assert not file.find(KEY) and path.read_text() == text


def test_newer_entries_and_unknown_fields_are_kept(path):
    document = {"format": "fusetrace-tuning", "version": 1, "note": "ours", "entries": [KEY | {"version": 2}, "odd"]}
    path.write_text(json.dumps(document))
    with pytest.warns(RuntimeWarning, match="2 of the entries .* are not of version 1"):
        file = TuningFile(path)
    assert not file.find(KEY)
    file.add(KEY)
    assert json.loads(path.read_text()) == document | {"entries": [*document["entries"], KEY | {"version": 1}]}


@pytest.mark.parametrize("content", [b'{"format": "fusetrace-tuning", "vers', b"\xff\x00", b'{"learning_rate": 1}'])
def test_a_corrupt_file_is_copied_before_it_is_replaced(path, content):
    path.write_bytes(content)
    with pytest.warns(RuntimeWarning, match="is ignored"):
        file = TuningFile(path)
    assert path.read_bytes() == content
    with pytest.warns(RuntimeWarning, match="started afresh"):
        file.add(KEY)
    assert [copy.read_bytes() for copy in path.parent.glob("*.corrupt")] == [content]
    assert TuningFile(path).find(KEY)


def test_a_failed_write_leaves_the_file_whole(path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    TuningFile(path).add(KEY)
    before = path.read_bytes()
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.warns(RuntimeWarning, match="cannot be saved .* No space"):
        TuningFile(path).add(KEY)
    assert path.read_bytes() == before and not list(path.parent.glob("*.partial"))


def test_a_link_and_the_permissions_survive(path, tmp_path):
    path.touch(0o600)
    (link := tmp_path / "link.json").symlink_to(path)
    TuningFile(link).add(KEY)
    assert link.is_symlink() and TuningFile(path).find(KEY) and path.stat().st_mode & 0o777 == 0o600


def test_processes_keep_each_others_entries(path):
    script = (
        "import pathlib, sys\n"
        "from fusetrace.tuning.store import TuningFile\n"
        "print(flush=True); input()\n"
        "for number in range(25): TuningFile(pathlib.Path(sys.argv[1])).add({'segment': [sys.argv[2], number]})"
    )
    command, pipes = [sys.executable, "-W", "error::RuntimeWarning", "-c", script, path], subprocess.PIPE
    writers = [subprocess.Popen([*command, name], stdin=pipes, stdout=pipes) for name in "ab"]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.write(b"\n")
        writer.stdin.flush()
    for writer in writers:
        writer.communicate()
    assert [writer.returncode for writer in writers] == [0, 0]
    assert len({str(entry) for entry in json.loads(path.read_text())["entries"]}) == 50
