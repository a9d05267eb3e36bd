"""A record of every format opens whole, and anything else is left out with its cause."""

import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rocm_boost
from rocm_boost import registry
from rocm_boost.documents import BadDocument
from rocm_boost.patches import PATCHES
from rocm_boost.report import page, runs
from rocm_boost.runs import folder, record
from rocm_boost.state import process
from rocm_boost.verdicts import Why
from tests.rig.boost import boosted
from tests.rig.records import record_this_process
from tests.tuning.test_formats import JSON, slots

FORMAT_1 = Path(__file__).with_name("format-1.json")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_format_1_opens_whole(encoding):
    loaded = record.loads(FORMAT_1.read_text().encode(encoding))
    assert json.loads(record.dumps(loaded)) == json.loads(FORMAT_1.read_bytes())


@given(st.data())
def test_any_edit_is_refused_or_can_be_shown(data):
    document = json.loads(FORMAT_1.read_bytes())
    places = list(slots(document))
    owner, name = places[data.draw(st.integers(0, len(places) - 1))]
    owner[name] = data.draw(JSON)
    try:
        run = runs._run({FORMAT_1: record.loads(json.dumps(document).encode())})
    except BadDocument:
        return
    json.dumps(run, allow_nan=False)
    report = {"runs": [run], "record": None, "measured": {"results": [], "error": None}}
    assert list(page.history.rows(report, in_full=True))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not JSON"),
        (b'{"format": 2}', "a newer rocm-boost wrote it"),
        (b" " * 2**17, "larger than 64 KiB"),
        (FORMAT_1.read_bytes().replace(b"1798769400.25", b"1e15"), "'updated' is out of range"),
    ],
    ids=["empty", "newer", "huge", "late_date"],
)
def test_a_bad_file_is_named_and_hides_no_other(boost_home, content, cause):
    good, bad = (folder.file_of(boost_home / "runs", digit * 16, "0" * 8) for digit in "01")
    good.parent.mkdir()
    shutil.copy(FORMAT_1, good)
    bad.write_bytes(content)
    report = rocm_boost.status()
    assert [run["program"] for run in report["runs"]] == ["app.py"]
    assert str(bad) in report["record"]["error"]
    assert cause in report["record"]["error"]
    assert bad.read_bytes() == content


def test_the_longest_reasons_still_give_a_file_that_opens():
    text = "\U0001f600\x1b\n" * 1000
    with boosted():
        for patch in PATCHES:
            for site in registry.sites_of(patch):
                tally = process.tally(patch.name, site.name)
                tally.failure, tally.declines = text, dict.fromkeys(Why, text)
                process.obstacles |= dict.fromkeys(Why, (site.name, text))
        assert "lost" in folder.read(record_this_process()).obstacles
