"""`tune --export`, `--import` and `--reset`."""

import dataclasses
import json
import os

import pytest

from rocm_boost import cli, installed
from rocm_boost.cli.tune import search
from rocm_boost.hardware.devices import Device
from rocm_boost.tuning import files, formats, results, store
from rocm_boost.tuning.results import STOCK, Candidate, Key, Result, Stack, Timing
from tests import rig

CARD = Device(0, "Radeon ü", "gfx1100", 48)
CHUNKS = Candidate.of("chunking", {"rows": 512})


def result(size="small", choice=CHUNKS, card=CARD, site="diffusers.dispatch"):
    timings = (Timing(STOCK, results.TIMED, 2.0), Timing(CHUNKS, results.TIMED, 1.0))
    return Result(
        Key(Stack.of(card, installed.releases("diffusers")), site, "a shape", size), choice, timings
    )


@pytest.fixture
def kept(boost_home):
    return store.Store(boost_home)


@pytest.fixture
def tune(capsys):
    def run(*words, code=0):
        returned = cli.main(["tune", *map(str, words)])
        out, err = capsys.readouterr()
        assert returned == code, out + err
        return err if code else out

    return run


@pytest.fixture
def file(tmp_path):
    return tmp_path / "my results.json"


def test_export_reset_and_import_need_no_torch(kept, file):
    kept.update([result()])
    program = f"""
        import sys
        sys.modules["torch"] = None
        from rocm_boost.cli import main
        for words in (["--export", {str(file)!r}], ["--reset"], ["--import", {str(file)!r}]):
            assert main(["tune", *words]) == 0
        assert main(["tune"]) == 1
    """
    done = rig.run(program, env={"ROCM_BOOST_HOME": kept.folder})
    assert "Removed 1 result" in done.stdout
    assert "Imported 1 result" in done.stdout
    assert "torch is not installed" in done.stderr
    assert list(kept.load().values()) == files.read(file) == [result()]
    assert str(kept.folder) not in file.read_text()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_import_takes_a_file_as_editors_save_it(tune, kept, file, encoding):
    text = json.dumps(json.loads(formats.dumps([result()])), indent=2, ensure_ascii=False)
    file.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    tune("--import", file)
    assert list(kept.load().values()) == [result()]


def test_import_counts_what_applies_and_loses_nothing(tune, kept, file, monkeypatch):
    monkeypatch.setattr(search, "find_gpus", lambda _: ([CARD], ""))
    crash = Timing(CHUNKS, results.CRASHED)
    own = [
        result("settled", STOCK),
        result("only here"),
        Result(result("crash").key, None, (crash,)),
    ]
    kept.update(own)
    foreign = result(card=dataclasses.replace(CARD, simulated_arch="gfx1151"))
    files.write(file, [result("settled"), result("crash"), result("new"), foreign])
    said = tune("--import", file)
    assert "Imported 3 results" in said
    assert "3 of 4" in said
    now = kept.load()
    assert len(now) == 5
    assert [now[each.key] for each in own[:2]] == own[:2]
    assert CHUNKS in now[own[2].key].dropped


def with_a_good_one(bad):
    return formats.dumps([result("good"), bad])


REFUSED = {
    "not JSON": "{",
    "nested too deeply": "[" * 200_000,
    "larger than": " " * (formats.MAX_BYTES + 1),
    "newer rocm-boost": '{"format": 99, "results": []}',
    "not a known site": with_a_good_one(result(site="elsewhere")),
    "'turbo' is not a patch": with_a_good_one(result(choice=Candidate("turbo"))),
    "'gemm' is not a patch": with_a_good_one(result(choice=Candidate("gemm"))),
    "'wide-heads' is not a patch": with_a_good_one(result(choice=Candidate("wide-heads"))),
    "takes no parameters": with_a_good_one(result(choice=Candidate.of("stock", {"rows": 1}))),
    "rows must be": with_a_good_one(result(choice=Candidate.of("chunking", {"rows": 0}))),
    "block_m must be": with_a_good_one(
        result().noting(Timing(Candidate.of("attention-kernel", {"block_m": 48}), results.WRONG))
    ),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_bad_file_is_refused_whole(tune, kept, file, cause):
    file.write_text(REFUSED[cause])
    said = tune("--import", file, code=1)
    assert cause in said
    assert str(file) in said
    assert kept.load() == {}


def test_paths_that_cannot_be_used_are_named(tune, tmp_path):
    for option, path in (
        ("--import", tmp_path / "absent.json"),
        ("--import", tmp_path),
        ("--export", tmp_path),
        ("--export", tmp_path / "absent" / "x.json"),
    ):
        assert str(path) in tune(option, path, code=1)


def test_export_replaces_neither_the_store_nor_a_pipe(tune, kept, file, tmp_path):
    kept.update([result()])
    file.symlink_to(kept.path)
    assert "the store itself" in tune("--export", file, code=1)
    os.mkfifo(tmp_path / "pipe")
    assert "not a regular file" in tune("--export", tmp_path / "pipe", code=1)


def test_reset_sets_each_unreadable_store_aside(tune, kept, file):
    files.write(file, [result()])
    contents = ["{corrupt", '{"format": 99}']
    kept.path.mkdir(exist_ok=True)
    paths = [kept.folder / "results.json", kept.file_of(result().key.stack)]
    for path, text in zip(paths, contents, strict=True):
        path.write_text(text)
        assert "--reset" in tune("--import", file, code=1)
        assert "set-aside" in tune("--reset")
    assert [path.read_text() for path in sorted(kept.folder.glob("*set-aside*"))] == contents
    assert "Nothing is stored" in tune("--reset")
    assert "Imported 1" in tune("--import", file)


def test_store_options_take_no_command(tune, kept):
    kept.update([result()])
    assert "no command" in tune("--reset", "--", "true", code=2)
    assert kept.load()
