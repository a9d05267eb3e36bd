"""Trials of paged attention, whose context only the GPU knows."""

import contextlib
from unittest import mock

import pytest
import torch

from rocm_boost.calls.paged import spec as specs
from rocm_boost.calls.paged.call import PagedCall
from rocm_boost.ops import paged_attention as op
from rocm_boost.tuning import conditions
from tests.rig import paged_hosts as hosts
from tests.rig.boost import boosted
from tests.rig.paged import PagedProblem

NAME, SITE = "paged-attention", hosts.ROCM


class Ways:
    """Both ways write the queries to the output, in `seconds[way](longest sequence)`."""

    def __init__(self, scripted):
        self.scripted, self.ran, self.error = scripted, [], 0
        self.seconds = {"stock": lambda keys: keys * 1e-6, "ours": lambda keys: keys * 1e-7}

    def run(self, way, query, out, lengths, max_queries):
        keys = int(lengths.max())
        self.ran.append((way, max_queries, keys))
        self.scripted.enqueue(1e-3 + self.seconds[way](keys))
        out.copy_(query + (self.error if way == "ours" and keys < 600 else 0))

    def stock(self, call):
        given = call.arguments
        if given["max_seq_len"] > 128 * 1024:  # vLLM then does without its HIP kernel.
            self.scripted.enqueue(1.0)
        self.run("stock", *map(given.get, ("query", "output", "seq_lens", "max_query_len")))

    def ours(self, query, out, lengths, max_queries, **_):
        self.run("ours", query, out, lengths, max_queries)

    def call(self, sequences=((1, 20),), **changes):
        """Returns the way that made it. The stock function launches no kernel meanwhile."""
        problem = PagedProblem(sequences, heads=1, kv_heads=1, dim=16, **hosts.LAYOUTS[SITE])
        given = hosts.arguments(SITE, problem) | changes
        self.ran = []
        with mock.patch("triton.runtime.interpreter.GridExecutor.__call__"):
            return "ours" if hosts.call(SITE, given).equal(given["query"]) else "stock"

    def choices(self):
        stored = self.scripted.stored()
        return {(r.key.size, r.key.replayed): r.choice and r.choice.patch for r in stored}


@pytest.fixture
def _imported():
    hosts.function(SITE)


@pytest.fixture
def ways(_imported, scripted, monkeypatch):
    ways = Ways(scripted)
    monkeypatch.setattr(op, "paged_attention", ways.ours)
    monkeypatch.setattr(PagedCall, "stock", lambda call: ways.stock(call))  # noqa: PLW0108
    return ways


@contextlib.contextmanager
def capturing(ways):
    with mock.patch.object(ways.scripted.machine, "capturing", True):
        yield


def test_a_warm_up_settles_decode_and_prefill_so_that_no_request_waits(ways):
    for is_first_run in (True, False):
        with boosted() as boost:
            with conditions.warm_up_for_graph():
                assert ways.call() == "ours"
                assert any(way == "stock" for way, *_ in ways.ran) == is_first_run
                assert ("ours", 2048, 20) in ways.ran  # Compiled for the program's own cache.
                with capturing(ways):
                    assert (ways.call(), ways.ran) == ("ours", [("ours", 1, 20)])
            for sequences in ([(1, 9)], [(5, 9)], [(9, 9)], [(1, 30), (300, 400)]):
                assert (ways.call(sequences), len(ways.ran)) == ("ours", 1)
        assert boost.warnings == []
    assert ways.choices() == {
        ("decode of up to 1", True): NAME,
        ("decode", False): NAME,
        ("speculative decode", False): NAME,
        ("prefill of up to 256 tokens", False): NAME,
        ("prefill of over 256 tokens", False): NAME,
    }
    assert not any(result.is_open for result in ways.scripted.stored())


def test_it_is_timed_on_a_long_context_whatever_the_programs_own(ways):
    ways.seconds = {"stock": lambda keys: keys * 1e-6, "ours": lambda _: 520e-6}
    with boosted():
        assert ways.call() == "ours"
    assert {keys for way, _, keys in ways.ran if way == "stock"} >= {513, 32769}
    assert ways.ran.count(("ours", 1, 20)) == 1


@pytest.mark.parametrize(("at_512", "way"), [(1.08, "ours"), (1.12, "stock")])
def test_a_win_on_long_contexts_may_not_cost_the_short_ones(ways, at_512, way):
    ways.seconds = {"stock": lambda keys: keys * 1e-6, "ours": lambda _: 1513e-6 * at_512 - 1e-3}
    with boosted():
        ways.call()
        assert (ways.call(), len(ways.ran)) == (way, way == "ours")
    assert not any(result.is_open for result in ways.scripted.stored())


def test_a_kernel_that_is_wrong_only_on_short_contexts_is_dropped(ways):
    ways.error = 1
    with boosted():
        ways.call()
    assert ways.scripted.outcomes() == {"stock": "timed", NAME: "wrong"}
    assert ways.choices() == {("decode", False): "stock"}


def test_a_slower_kernel_leaves_the_hosts_in_place(ways):
    ways.seconds["ours"] = lambda keys: keys * 2e-6
    with boosted(), conditions.warm_up_for_graph():
        ways.call()
        with capturing(ways):
            assert ways.call() == "stock"
    assert set(ways.choices().values()) == {"stock"}


@pytest.mark.parametrize("spender", ["vllm.w4a16", SITE])
def test_other_sites_trials_cannot_use_up_the_time_of_a_warm_up(ways, spender):
    with boosted():
        conditions.spend(conditions.TOTAL_SECONDS - 1, spender)
        with conditions.warm_up_for_graph():
            conditions.spend(conditions.TOTAL_SECONDS / 2, spender)
            ways.call()
    assert (("decode of up to 1", True) in ways.choices()) == (spender != SITE)
    assert ("prefill of over 256 tokens", False) in ways.choices()


def test_one_sequence_is_settled_before_the_large_batches_can_spend_the_time(ways):
    with boosted(set="trial.total_seconds=0.001"), conditions.warm_up_for_graph():
        ways.call([(1, 20)] * 9)
    assert [size for size, replayed in ways.choices() if replayed] == ["decode of up to 1"]


def test_a_seeded_batch_has_one_long_sequence_among_shorter_ones(ways):
    with boosted():
        ways.call([(1, 20)] * 64)
    assert ways.ran[0] == ("stock", 1, 8193)


@pytest.mark.parametrize("beats_hip", [True, False])
def test_a_context_too_long_for_the_hip_kernel_meets_the_kernel_that_replaces_it(ways, beats_hip):
    ways.seconds["ours"] = lambda keys: keys * (1e-7 if beats_hip else 2e-6)
    with boosted():
        ways.call(max_seq_len=2**18)
        assert ways.call(max_seq_len=2**18) == "ours"
        assert ways.call() == ("ours" if beats_hip else "stock")
    assert (("decode, vast context", False) in ways.choices()) != beats_hip


def test_no_trial_starts_inside_another(ways, monkeypatch):
    moments = set()
    stock = ways.stock
    monkeypatch.setattr(ways, "stock", lambda c: (moments.add(conditions.bad_moment()), stock(c)))
    with boosted():
        ways.call()
        assert moments == {"another trial is running on this GPU"}
        assert conditions.bad_moment() is None


def test_the_seeded_cache_is_bounded(ways, monkeypatch):
    sizes, stock = [], ways.stock

    def measure(call):
        sizes.append(sum(call.arguments[name].nbytes for name in ("key_cache", "value_cache")))
        stock(call)

    monkeypatch.setattr(ways, "stock", measure)
    monkeypatch.setattr("rocm_boost.calls.paged.seeded.SEEDED_CACHE_BYTES", 2**18)
    state = torch.get_rng_state()
    with boosted():
        ways.call()
    assert max(sizes) == 2**18 < specs.SEEDED_CACHE_BYTES
    assert torch.get_rng_state().equal(state)
