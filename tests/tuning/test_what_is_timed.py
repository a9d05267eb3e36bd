"""Seeded inputs, the Python of an eager call, and the other sizes of a winner's class."""

import pytest
import torch

from rocm_boost.calls.sdpa.call import SdpaCall
from rocm_boost.calls.sdpa.stock import SDPA
from rocm_boost.state import process
from rocm_boost.tuning import sizes
from tests.rig.boost import boosted, no_limits
from tests.rig.scripted_trial import quick_kernel

ONLY_OURS = "chunking,kv-layout"


def cross(scripted, queries, keys):
    return [scripted.inputs(queries)[0], *scripted.inputs(keys, seed=1)[1:]]


def test_a_warm_up_on_one_repeated_token_hides_no_wrong_kernel(scripted):
    inputs = [tensor[:, :1].expand_as(tensor).contiguous() for tensor in scripted.inputs()]
    scripted.kernel, scripted.seconds["kernel"] = lambda q, k, value, **_: value.clone(), 1e-3
    with boosted():
        scripted.assert_right(scripted.call(inputs), inputs)
    assert (scripted.choice(), scripted.outcomes()["attention-kernel"]) == ("stock", "wrong")


def test_a_kernel_that_is_wrong_only_on_the_programs_data_is_rejected_too(scripted):
    def overflows(query, key, value, **_):
        return quick_kernel(query, key, value) * (1 if query.abs().max() < 10 else torch.nan)

    scripted.kernel, scripted.seconds["kernel"] = overflows, 1e-3
    with boosted():
        scripted.call([tensor * 5 for tensor in scripted.inputs()])
    assert (scripted.choice(), scripted.outcomes()["attention-kernel"]) == ("stock", "wrong")


@pytest.mark.parametrize("which", range(3))
@pytest.mark.parametrize("value", [0.0, torch.nan, torch.inf])
def test_a_warm_up_on_zeros_or_garbage_is_enough(scripted, which, value):
    inputs, scripted.seconds["kernel"] = scripted.inputs(), 5e-3
    inputs[which][:, : 1 if value else None] = value
    with boosted(disable=ONLY_OURS):
        scripted.call(inputs)
    assert (scripted.choice(), scripted.stored()[0].is_open) == ("attention-kernel", False)


def test_a_class_can_be_settled_before_any_call(scripted):
    scripted.seconds["kernel"] = 5e-3
    blank = [torch.full_like(t, torch.nan).transpose(1, 2) for t in scripted.inputs()]
    template = SdpaCall(*blank, None, 0.0, False, None, False, None, SDPA)
    with boosted() as boost:
        assert process.dispatchers["diffusers.dispatch"].settle(template)
        assert boost.calls("attention-kernel") == 0
        scripted.assert_right(scripted.call())
        assert scripted.ran == ["kernel"]


@pytest.mark.parametrize(("python", "choice"), [(22e-6, "attention-kernel"), (40e-6, "stock")])
def test_a_faster_kernel_loses_if_its_python_could_slow_the_program(scripted, python, choice):
    scripted.seconds |= {"stock": 200e-6, "kernel": 100e-6}
    scripted.python = {"stock": 20e-6, "kernel": python}
    scripted.kernel = scripted.remembering(quick_kernel)
    with boosted(disable=ONLY_OURS):
        scripted.call(tokens=100)
    assert scripted.choice() == choice


def test_a_winner_at_many_keys_does_not_take_a_call_with_few(scripted, monkeypatch):
    """The figures of the case that showed this: 2,000 keys, then 0.64x at 77."""
    monkeypatch.setattr(sizes, "MIN_FLOPS", 1e7)
    scripted.seconds["kernel"] = 8e-3
    scripted.pace = lambda way, queries, keys: 2 if way == "kernel" and keys < 150 else 1
    many, few = cross(scripted, 1000, 400), cross(scripted, 1000, 77)
    with boosted(disable=ONLY_OURS):
        scripted.call(many)
    for variables in ({"disable": f"{ONLY_OURS},trial"}, {"disable": ONLY_OURS}):
        with boosted(**variables) as boost:
            scripted.assert_right(scripted.call(few), few)
            assert boost.calls("attention-kernel") == 0
            scripted.call(cross(scripted, 1000, 390))
            assert scripted.ran == ["kernel"]
    first, second = scripted.stored()
    assert (second.key, second.choice.patch) == (first.key._replace(part=2), "stock")


def test_a_winner_at_a_small_size_does_not_take_a_large_call_where_it_is_slower(scripted):
    scripted.seconds |= {"stock": 4e-3, "kernel": 3e-3}
    scripted.pace = lambda way, queries, keys: 2 if way == "kernel" and queries > 400 else 1
    with boosted(disable=ONLY_OURS):
        scripted.call(tokens=200)
    with boosted(disable=f"{ONLY_OURS},trial"):
        for tokens, ran in ((100, ["kernel"]), (220, ["kernel"]), (500, [])):
            scripted.call(tokens=tokens)
            assert scripted.ran == ran


def test_a_winner_everywhere_takes_its_whole_class(scripted):
    scripted.seconds["kernel"] = 5e-3
    with boosted():
        scripted.call()
        for tokens in (100, 1024):
            scripted.call(tokens=tokens)
            assert scripted.ran == ["kernel"]


def test_a_winner_that_is_wrong_at_an_edge_of_its_class_gives_way(scripted):
    scripted.seconds |= {"kernel": 5e-3, "kv-layout": 7e-3}
    scripted.faults["kernel"] = lambda output: output * (output.size(2) > 500)
    with boosted():
        scripted.call()
    assert (scripted.choice(), scripted.outcomes()["attention-kernel"]) == ("kv-layout", "wrong")


def test_a_decode_step_that_reads_enough_has_a_class(scripted, monkeypatch):
    monkeypatch.setattr(sizes, "MIN_BYTES", 2**17)
    scripted.seconds["kernel"] = 5e-3
    with boosted():
        scripted.call(cross(scripted, 1, 200))
        assert scripted.stored() == []
        for keys in (600, 601):
            inputs = cross(scripted, 1, keys)
            scripted.assert_right(scripted.call(inputs), inputs)
    assert scripted.ran == ["kernel"]
    assert scripted.stored()[0].key.size.startswith("decode of up to 1, up to 1024 keys")


def test_after_a_no_the_later_steps_of_a_generation_are_not_decided_again(scripted, monkeypatch):
    monkeypatch.setattr(sizes, "MIN_BYTES", 2**17)
    with boosted():
        for keys in (600, 601):
            scripted.call(cross(scripted, 1, keys))
        monkeypatch.setattr(SdpaCall, "describe", lambda _: 1 / 0)
        scripted.call(cross(scripted, 1, 602))
        assert not any(tally.failure for tally in process.tallies.values())
    assert scripted.choice() == "stock"


def test_a_shipped_rule_is_also_kept_from_the_edge_where_it_is_slower(scripted):
    scripted.seconds["chunking"] = 5e-3
    scripted.pace = lambda way, _, keys: 4 if way == "chunking" and keys < 500 else 1
    with boosted(arch="gfx1201", set=no_limits("chunking"), disable="attention-kernel,kv-layout"):
        scripted.call()
        assert scripted.ran[-1] == "chunking"
        scripted.call([scripted.inputs()[0], *scripted.inputs(320)[1:]])
    assert [result.choice.patch for result in scripted.stored()] == ["chunking", "stock"]
