"""The trial that comes before the first AWQ layer is converted, on a stand-in card."""

import contextlib
import functools
import tempfile
import threading

import pytest
import torch

from rocm_boost.calls import awq as calls
from rocm_boost.hosts.vllm.awq_seeded import SeededLayer
from rocm_boost.tuning import conditions, locks, race, store, timer
from tests.rig import awq
from tests.rig.awq import CONVERTED, STOCK, new_vllm_process  # noqa: F401
from tests.rig.boost import boosted
from tests.rig.rocm_torch import rocm_torch

pytestmark = awq.ON_A_STAND_IN_CARD


class Card:
    """The checks run vLLM's real methods. A replay takes the seconds that the test sets."""

    def __init__(self):
        self.seconds = {"stock": 2e-3, "converted": 1e-3}
        self.now, self.replayed = 0.0, []

    def sampler(self, call):
        way = "stock" if getattr(call.func, "__name__", "") == "run_stock" else "converted"
        self.replayed.append(way)
        return lambda repeats: timer.Sample(self.seconds[way])


@pytest.fixture
def card(monkeypatch, tmp_path):
    card = Card()
    monkeypatch.setattr(calls, "SEEDED_SIDE", 64)
    monkeypatch.setattr(race, "MIN_SECONDS", 0)
    monkeypatch.setattr(timer, "Replays", lambda *_: card)
    monkeypatch.setattr(timer, "clock", lambda: card.now)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))  # Keeps the card's lock to this test.
    return card


@contextlib.contextmanager
def process_start(mode=0, **variables):
    """Yields what the process has said, and a function that builds a layer."""
    engine = awq.engine(mode)
    with rocm_torch("gfx1150"), boosted(**variables) as boost:
        yield boost, functools.partial(awq.method_of, engine)


def outcomes():
    (result,) = store.current().load().values()
    return {timing.candidate.patch: timing.outcome for timing in result.timings}


@pytest.mark.parametrize(("seconds", "method"), [(1e-3, CONVERTED), (1.95e-3, STOCK)])
def test_one_trial_finds_the_faster_method_for_every_layer_and_run(card, seconds, method):
    card.seconds["converted"] = seconds
    for _ in range(2):
        with process_start() as (boost, build):
            assert [build(), build(n=32, k=256)] == [method, method]
            assert outcomes() == {"stock": "timed", "awq": "timed"}
            assert boost.warnings == []
    assert card.replayed == ["stock", "converted"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_compiled_engine_races_the_branch_that_it_would_run(card, dtype, monkeypatch):
    monkeypatch.delattr(awq.auto_awq.ops, "awq_gemm")
    with process_start(mode=3) as (_, build):
        assert build(dtype=dtype) is CONVERTED
        (key,) = store.current().load()
        assert key.shape.endswith("compiled")


def slightly_off(function):
    return lambda *args, **kwargs: function(*args, **kwargs) * 1.02


def missing_code(_):
    def launch(*_, **__):
        raise RuntimeError("invalid device function")

    return launch


@pytest.mark.parametrize(("fault", "outcome"), [(slightly_off, "wrong"), (missing_code, "failed")])
@pytest.mark.parametrize(
    ("owner", "name"),
    [(awq.auto_awq.ops, "wvSplitK_int4_g"), (awq.KERNEL_MODULE, "triton_w4a16_skinny_fmt_gemm")],
    ids=["hip", "triton"],
)
def test_a_fault_in_either_half_keeps_layers_stock(card, monkeypatch, owner, name, fault, outcome):
    monkeypatch.setattr(owner, name, fault(getattr(owner, name)))
    with process_start() as (_, build):
        assert build() is STOCK
        assert outcomes() == {"awq": outcome}


@pytest.mark.parametrize(("error", "method"), [(0.005, CONVERTED), (0.05, STOCK)])
def test_the_reference_is_float64_and_the_stock_method_must_be_near_it(
    card, monkeypatch, error, method
):
    stock = SeededLayer.stock
    monkeypatch.setattr(SeededLayer, "stock", lambda call: stock(call) * (1 + error))
    with process_start() as (_, build):
        assert build() is method


def test_without_a_verdict_nothing_is_converted(card):
    with process_start(disable="trial") as (_, build):
        assert build() is STOCK
    with process_start() as (_, build), conditions.paused("a bad moment"):
        assert build() is STOCK
    assert card.replayed == []


def test_a_layer_that_is_built_on_meta_is_tried_on_the_engines_device(card, monkeypatch):
    monkeypatch.setattr(awq, "CPU", torch.device("meta"))
    with process_start() as (boost, build):
        assert (build(), boost.warnings) == (CONVERTED, [])


def test_a_trial_leaves_the_random_state_alone(card):
    state = torch.get_rng_state()
    with process_start() as (_, build):
        assert build() is CONVERTED
    assert torch.equal(torch.get_rng_state(), state)


@pytest.fixture
def lock(boost_home):
    return boost_home / "rocm-boost-Stand-in-gfx1150.lock"


def test_a_rank_waits_for_its_siblings_verdict(card, lock, boost_home):
    with process_start() as (_, build):
        build()
    files = {path: path.read_bytes() for path in boost_home.rglob("*.json")}
    for path in files:
        path.unlink()
    is_held = threading.Event()

    def sibling():
        with locks.held(lock, 0):
            is_held.set()
            threading.Event().wait(0.5)
            for path, content in files.items():
                path.write_bytes(content)

    thread = threading.Thread(target=sibling)
    with process_start() as (_, build):
        thread.start()
        is_held.wait()
        assert build() is CONVERTED
    thread.join()
    assert card.replayed == ["stock", "converted"]


def test_a_lock_that_is_never_released_costs_one_wait(card, lock, monkeypatch):
    waits, held = [], locks.held

    def impatient(path, seconds):
        waits.append(seconds)
        card.now += seconds
        return held(path, 0)

    with held(lock, 0), process_start() as (boost, build):
        monkeypatch.setattr(locks, "held", impatient)
        assert [build(), build(), build(n=32)] == [STOCK] * 3
        (warning,) = boost.warnings
    assert "gave up" in warning
    assert (len(waits), card.replayed) == (1, [])
