import dataclasses
import errno
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rocm_boost.tuning import files, formats, store
from rocm_boost.tuning.formats import BadResults
from rocm_boost.tuning.results import STOCK, Candidate
from tests.rig.boost import boosted

FIXTURE = Path(__file__).with_name("format-1.json")
SAMPLES = formats.loads(FIXTURE.read_bytes())


def test_format_1_opens_whole_and_is_written_back_the_same():
    won, lost, unfinished = SAMPLES
    assert won.choice == Candidate.of("chunking", {"rows": 512})
    assert (won.key.stack.arch, won.ms(STOCK), won.ms(won.choice)) == ("gfx1151", 30.0, 10.0)
    assert (lost.choice, unfinished.choice) == (STOCK, None)
    assert json.loads(formats.dumps(SAMPLES)) == json.loads(FIXTURE.read_bytes())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_it_reads_files_as_editors_save_them(encoding):
    assert formats.loads(FIXTURE.read_text().replace("\n", "\r\n").encode(encoding)) == SAMPLES


BAD_FILES = {
    "not JSON": b'{"format": 1, "resu',
    "newer rocm-boost": b'{"format": 2, "results": {}}',
    "nested too deeply": b"[" * 200_000,
    "larger than": b" " * (formats.MAX_BYTES + 1),
    "'format' is missing": b"[]",
    "'note' is not a known field": b'{"format": 1, "results": [], "note": 1}',
    "result 1: 'ms' is out of range": FIXTURE.read_bytes().replace(b"30.0", b"NaN"),
    "not a short line": FIXTURE.read_bytes().replace(b"Example", rb"\u001b[2J"),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_store_gets_one_warning_and_stays_as_it_is(scripted, boost_home, cause):
    path = boost_home / "results.json"
    path.write_bytes(BAD_FILES[cause])
    assert_runs_on(scripted, path, cause)
    assert path.read_bytes() == BAD_FILES[cause]


def assert_runs_on(scripted, path, cause, **variables):
    scripted.seconds["kernel"] = 5e-3
    with boosted(**variables) as boost:
        scripted.assert_right(scripted.call())
        scripted.call(head_dim=16)
        scripted.call()
    (warning,) = boost.warnings
    assert cause in warning
    assert str(path) in warning
    assert scripted.ran == ["kernel"]


def test_a_read_only_store_is_not_replaced(scripted, boost_home):
    path = boost_home / "results.json"
    path.write_bytes(FIXTURE.read_bytes())
    path.chmod(0o444)
    assert_runs_on(scripted, path, "read-only")
    assert path.read_bytes() == FIXTURE.read_bytes()


def test_a_full_disk_loses_nothing(scripted, boost_home, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = boost_home / "results.json"
    path.write_bytes(FIXTURE.read_bytes())
    monkeypatch.setattr(os, "fsync", full)
    assert_runs_on(scripted, path, "No space left")
    assert path.read_bytes() == FIXTURE.read_bytes()
    assert not list(boost_home.glob("*.tmp"))


def test_a_folder_that_cannot_be_made_stops_only_storing(scripted, boost_home):
    (boost_home / "file").touch()
    home = boost_home / "file" / "folder"
    assert_runs_on(scripted, home, "cannot write", home=str(home))


WRITER = """
import dataclasses, sys
from pathlib import Path
from rocm_boost.tuning import files, formats, store
fixture, folder, name, count = sys.argv[1:]
sample = files.read(Path(fixture))[0]
for number in range(int(count)):
    key = sample.key._replace(size=f"{name} {number}")
    store.Store(Path(folder)).update([dataclasses.replace(sample, key=key)])
    print(number, flush=True)
"""


def start_writer(folder, name, count):
    command = [sys.executable, "-c", WRITER, FIXTURE, folder, str(name), str(count)]
    return subprocess.Popen(command, stdout=subprocess.PIPE)


def test_eight_writers_at_once_lose_nothing(tmp_path):
    writers = [start_writer(tmp_path, name, 8) for name in range(8)]
    for writer in writers:
        writer.communicate()
    assert [writer.returncode for writer in writers] == [0] * 8
    assert len(store.Store(tmp_path).load()) == 64


def test_a_killed_writer_leaves_it_readable(tmp_path):
    kept, written = store.Store(tmp_path), 0
    for name in range(1, 6):
        with start_writer(tmp_path, name, 10**6) as writer:
            for _ in range(name):
                writer.stdout.readline()
                for _ in range(20):  # What a reader sees at any moment is what a kill would leave.
                    kept.load()
            writer.kill()
        written += name
        assert len(kept.load()) >= written


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)


def slots(node):
    if isinstance(node, dict | list):
        for name in node if isinstance(node, dict) else range(len(node)):
            yield node, name
            yield from slots(node[name])


@given(st.data())
def test_any_edit_is_either_refused_or_kept_exactly(data):
    document = json.loads(FIXTURE.read_bytes())
    places = list(slots(document))
    owner, name = places[data.draw(st.integers(0, len(places) - 1))]
    owner[name] = data.draw(JSON)
    try:
        loaded = formats.loads(json.dumps(document).encode())
    except BadResults:
        return
    assert json.loads(formats.dumps(loaded)) == document


@given(st.binary())
def test_noise_is_refused(data):
    with pytest.raises(BadResults):
        formats.loads(data)


def test_what_could_not_be_read_back_is_never_written(tmp_path):
    broken = dataclasses.replace(SAMPLES[0], example="two\nlines")
    with pytest.raises(files.StoreError, match="cannot write"):
        store.Store(tmp_path).update([broken])
    assert not (tmp_path / "results.json").exists()
