"""Files of every format open whole, and anything else is refused with its cause."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rocm_boost.documents import BadDocument
from rocm_boost.tuning import formats, store
from rocm_boost.tuning.results import STOCK, Candidate

FORMAT_1, FORMAT_2 = (Path(__file__).with_name(f"format-{number}.json") for number in (1, 2))
SAMPLES = formats.loads(FORMAT_2.read_bytes())


def as_format_1(results):
    """Only the keys that format 1 had."""
    sample = json.loads(FORMAT_1.read_bytes())["results"][0]
    entries = [{name: formats.to_json(result)[name] for name in sample} for result in results]
    for entry in entries:
        entry["timings"] = [{n: t[n] for n in sample["timings"][0]} for t in entry["timings"]]
    return {"format": 1, "results": entries}


def test_format_1_opens_whole_and_loses_nothing_as_format_2():
    won, lost, unfinished = loaded = formats.loads(FORMAT_1.read_bytes())
    assert won.choice == Candidate.of("chunking", {"rows": 512})
    assert (won.key.stack.arch, won.ms(STOCK), won.ms(won.choice)) == ("gfx1151", 30.0, 10.0)
    assert (lost.choice, unfinished.choice) == (STOCK, None)
    assert (won.within_rule, lost.within_rule, won.is_open) == (True, False, True)
    again = formats.loads(formats.dumps(loaded).encode())
    assert as_format_1(again) == json.loads(FORMAT_1.read_bytes())


def test_format_2_opens_whole_and_is_written_back_the_same():
    bounded, replayed = SAMPLES
    assert [bounded.covers({"keys": keys}) for keys in (77, 9472)] == [False, True]
    assert (bounded.is_open, replayed.is_open) == (False, True)
    assert replayed.key.label.endswith("replayed, part 2")
    assert json.loads(formats.dumps(SAMPLES)) == json.loads(FORMAT_2.read_bytes())


def test_format_2_may_lack_the_keys_for_estimates():
    document = json.loads(FORMAT_2.read_bytes())
    del document["results"][0]["work"], document["results"][0]["savings"]
    assert formats.loads(json.dumps(document).encode()) == SAMPLES


def test_a_stacks_file_keeps_its_name(tmp_path):
    assert (
        store.Store(tmp_path).file_of(SAMPLES[0].key.stack)
        == tmp_path / "results/61e12fcf9a8191ea.json"
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_it_reads_files_as_editors_save_them(encoding):
    assert formats.loads(FORMAT_2.read_text().replace("\n", "\r\n").encode(encoding)) == SAMPLES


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


@pytest.mark.parametrize("fixture", [FORMAT_1, FORMAT_2], ids=["1", "2"])
@given(st.data())
def test_any_edit_is_either_refused_or_kept_exactly(fixture, data):
    document = json.loads(fixture.read_bytes())
    places = list(slots(document))
    owner, name = places[data.draw(st.integers(0, len(places) - 1))]
    owner[name] = data.draw(JSON)
    try:
        loaded = formats.loads(json.dumps(document).encode())
    except BadDocument:
        return
    written = as_format_1(loaded) if fixture == FORMAT_1 else json.loads(formats.dumps(loaded))
    assert written == document


@given(st.binary())
def test_noise_is_refused(data):
    with pytest.raises(BadDocument):
        formats.loads(data)
