import dataclasses
import errno
import fcntl
import os
import subprocess
import sys

import filelock
import pytest

from rocm_boost.tuning import files, formats, store
from tests.rig.boost import boosted
from tests.tuning.test_formats import FORMAT_2, SAMPLES

GOOD = FORMAT_2.read_bytes()
BAD_FILES = {
    "not JSON": b'{"format": 2, "resu',
    "newer rocm-boost": b'{"format": 3, "results": {}}',
    "nested too deeply": b"[" * 200_000,
    "larger than": b" " * (formats.MAX_BYTES + 1),
    "'format' is missing": b"[]",
    "'note' is not a known field": b'{"format": 2, "results": [], "note": 1}',
    "result 1: 'ms' is out of range": GOOD.replace(b"30.0", b"NaN"),
    "not a short line": GOOD.replace(b"Example", rb"\u001b[2J"),
}


@pytest.fixture
def path(scripted, boost_home):
    """The file of the stand-in card, with a result for some other model."""
    with boosted():
        scripted.call(heads=3)
    (path,) = store.Store(boost_home).every_file()
    return path


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_store_gets_one_warning_and_stays_as_it_is(scripted, path, cause):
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


def test_a_read_only_store_is_not_replaced(scripted, path):
    before = path.read_bytes()
    path.chmod(0o444)
    assert_runs_on(scripted, path, "read-only")
    assert path.read_bytes() == before


def test_a_full_disk_loses_nothing(scripted, path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    assert_runs_on(scripted, path, "No space left")
    assert path.read_bytes() == before
    assert not list(path.parent.glob("*.tmp"))


@pytest.mark.filterwarnings("ignore:flock not supported")
@pytest.mark.parametrize("error", [errno.ENOLCK, errno.ENOSYS, errno.EAGAIN])
def test_trials_run_and_are_kept_on_a_file_system_that_cannot_lock(
    scripted, boost_home, monkeypatch, error
):
    """filelock 3.20 reports ENOLCK as it does EAGAIN: as a lock that another process holds."""

    def flock(descriptor, operation, real=fcntl.flock):
        if any(os.path.samestat(os.fstat(descriptor), p.stat()) for p in boost_home.rglob("*")):
            raise OSError(error, os.strerror(error))
        real(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", flock)
    scripted.seconds["kernel"] = 5e-3
    with boosted() as boost:
        scripted.assert_right(scripted.call())
    assert (scripted.choice(), boost.warnings) == ("attention-kernel", [])


def test_a_suspended_writer_is_waited_for_only_once(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "_LOCK_SECONDS", 0.05)
    kept, waits = store.Store(tmp_path), []
    with filelock.FileLock(tmp_path / "results.lock"):
        acquire = filelock.FileLock.acquire

        def counted(lock, timeout=None, **options):
            waits.append(timeout)
            return acquire(lock, timeout, **options)

        monkeypatch.setattr(filelock.FileLock, "acquire", counted)
        for _ in range(2):
            with pytest.raises(files.StoreError, match="another process holds"):
                kept.update(SAMPLES)
    assert list(filter(None, waits)) == [0.05]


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
    command = [sys.executable, "-c", WRITER, FORMAT_2, folder, str(name), str(count)]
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


def test_what_could_not_be_read_back_is_never_written(tmp_path):
    broken = dataclasses.replace(SAMPLES[0], example="two\nlines")
    with pytest.raises(files.StoreError, match="cannot write"):
        store.Store(tmp_path).update([broken])
    assert store.Store(tmp_path).every_file() == []


def test_a_thread_that_asks_while_another_is_reading_gets_the_results(tmp_path, monkeypatch):
    store.Store(tmp_path).update(SAMPLES)
    kept, key, read_bytes, seen = store.Store(tmp_path), SAMPLES[0].key, files.read_bytes, []

    def overtaken(path):
        monkeypatch.setattr(files, "read_bytes", read_bytes)
        seen.append(kept.get(key))
        return read_bytes(path)

    monkeypatch.setattr(files, "read_bytes", overtaken)
    assert [kept.get(key), *seen] == [SAMPLES[0]] * 2
