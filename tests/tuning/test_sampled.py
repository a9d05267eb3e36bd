"""Trials of convolutions, whose stock call may take minutes or not fit."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from diffusers.models.autoencoders.autoencoder_kl_wan import WanCausalConv3d

from rocm_boost import installed
from rocm_boost.state import process
from rocm_boost.tuning import conditions
from tests.rig.boost import boosted
from tests.rig.convolution import error_of, exact, operands
from tests.rig.scripted_convolution import SAMPLE, ScriptedConvolutions
from tests.rig.scripted_trial import ScriptedTrial

FULL = 8 * SAMPLE
stored = ScriptedTrial.stored


@pytest.fixture
def card(monkeypatch):
    with ScriptedConvolutions(monkeypatch).running() as card, torch.no_grad():
        yield card


def convolve(positions=FULL, outputs=4):
    tensors = operands((1, 4, 6, positions // 32 + 2, 10), outputs, dtype=torch.float32)
    output = F.conv3d(*tensors)
    assert error_of(output, exact(*tensors)) < 1e-5


def per_call(seconds):
    """For a call of the full size."""
    return lambda positions: seconds * positions / FULL


def winner():
    (result,) = stored()
    return dict(result.choice.parameters).get("method", "stock")


@pytest.mark.parametrize(("fastest", "method"), [("kernel", "triton"), ("conv2d", "conv2d")])
def test_the_stock_call_runs_only_on_a_sample(card, fastest, method):
    card.seconds[fastest] = lambda positions: positions * 5e-6
    with boosted() as boost:
        convolve()
        card.ran.clear()
        convolve()
        assert {way for way, _ in card.ran} == {fastest}
        assert process.calls("conv3d") == 2
    assert winner() == method
    assert not boost.warnings


def test_a_stock_call_of_a_minute_is_never_made(card):
    card.seconds["stock"] = per_call(60)
    with boosted():
        seconds = card.elapsed(lambda: [convolve(outputs=n) for n in range(1, 9)])
    assert card.calls("stock", FULL) == 0
    # Twice for each class, on an eighth of the call. The time saved pays for the next trial.
    assert seconds < 8 * (2 * 60 / 8 + 1)
    assert [result.choice.patch for result in stored()] == ["conv3d"] * 8


@pytest.mark.parametrize(("search", "stock"), [(3, 0.01), (0, 5), (4, 1), (0, 15)])
def test_many_classes_that_stock_wins_cost_under_20_seconds(card, search, stock):
    card.search_seconds = search
    card.seconds = {"stock": per_call(stock)} | dict.fromkeys(
        ("kernel", "conv2d"), per_call(1.2 * stock)
    )
    with boosted():
        seconds = card.elapsed(lambda: [convolve(outputs=n) for n in range(1, 13)])
    assert 0 < len(stored()) < 12
    assert seconds < 12 * (search + stock) + 20


def test_so_do_classes_that_each_need_a_long_compilation(card):
    card.search_seconds, card.seconds["stock"], compiled = 2, per_call(0.01), set()

    def compile_once(output):
        card.now += 9 * (output.size(1) not in compiled)
        compiled.add(output.size(1))
        return output

    card.fault = compile_once
    with boosted():
        seconds = card.elapsed(lambda: [convolve(outputs=n) for n in range(1, 5)])
    assert 9 < seconds - 4 * 2.01 < 20


def test_other_trials_leave_convolutions_their_time(card):
    card.seconds["kernel"] = per_call(0.001)
    with boosted():
        conditions.spend(conditions.TOTAL_SECONDS)
        convolve()
    assert winner() == "triton"


def test_a_later_run_confirms_the_verdict_and_tries_the_other_tiles(card):
    card.seconds["kernel"] = per_call(0.02)
    with boosted():
        convolve(outputs=40)
        card.now += 100
        card.ran.clear()
        convolve(outputs=40)
        assert card.ran == [("kernel", FULL)]
    assert stored()[0].is_open
    for _ in range(2):
        with boosted():
            convolve(outputs=40)
    (result,) = stored()
    assert not result.is_open
    assert len([timing for timing in result.timings if timing.ms]) == 4
    card.ran.clear()
    with boosted():
        convolve(outputs=40)
    assert card.ran == [("kernel", FULL)]


def test_a_wrong_kernel_is_dropped(card):
    card.seconds |= {"kernel": per_call(0.001), "conv2d": per_call(0.02)}
    card.fault = lambda output: output.roll(1, -1)
    with boosted():
        convolve()
    assert winner() == "conv2d"


def test_without_triton_conv2d_still_races(card, monkeypatch):
    monkeypatch.setattr(installed, "has_triton", lambda: False)
    card.seconds |= {"kernel": per_call(0.001), "conv2d": per_call(0.02)}
    with boosted() as boost:
        convolve()
    assert (winner(), card.calls("kernel"), boost.warnings) == ("conv2d", 0, [])


def test_slowness_that_only_large_shapes_show_is_found_and_remembered(card):
    card.seconds["stock"] = lambda n: n * 5e-6 if n < FULL else 60
    with boosted():
        for _ in range(4):
            convolve()
    # The program's own first two calls, and no further one.
    assert card.calls("stock", FULL) == 2
    for _ in range(3):  # The races that follow must not hand it back.
        card.ran.clear()
        with boosted():
            convolve()
            convolve(FULL // 2)
        assert (card.calls("stock", FULL), card.calls("stock", FULL // 2)) == (0, 1)


def test_so_is_that_of_a_candidate_which_calls_the_library(card, monkeypatch):
    monkeypatch.setattr(installed, "has_triton", lambda: False)
    card.seconds["conv2d"] = lambda n: n * 5e-6 if n < FULL else 10
    with boosted():
        for _ in range(3):
            convolve()
    card.ran.clear()
    with boosted():
        convolve()
    assert card.ran == [("stock", FULL)]


def test_where_every_way_is_slow_at_full_size_no_call_is_added(card, monkeypatch):
    monkeypatch.setattr(installed, "has_triton", lambda: False)
    card.seconds |= {
        "stock": lambda n: n * 5e-6 if n < FULL else 30,
        "conv2d": lambda n: n * 1e-5 if n < FULL else 35,
    }
    with boosted():
        assert card.elapsed(lambda: [convolve() for _ in range(4)]) < 4 * 30 + 6
    card.ran.clear()
    with boosted():
        for _ in range(4):
            convolve()
    assert card.ran == [("stock", FULL)] * 4


def test_a_burst_of_other_work_does_not_change_the_choice(card):
    times = iter([0.4, 0.4])
    card.seconds["stock"] = lambda n: n * 5e-6 if n < FULL else next(times, n * 5e-6)
    with boosted():
        for _ in range(5):
            convolve()
    assert {result.choice.patch for result in stored()} == {"stock"}


def test_a_librarys_search_is_not_taken_for_slowness(card):
    card.search_seconds, card.seconds["stock"] = 5, lambda n: n * 5e-6
    with boosted():
        for _ in range(3):
            convolve()
        card.machine.synchronize = None  # Nothing may wait for the GPU any more.
        convolve()
        assert process.calls("conv3d") == 0
    assert (winner(), card.calls("stock", FULL)) == ("stock", 4)


@pytest.mark.parametrize("time_left", ["", "trial.total_seconds=0"])
def test_a_call_that_stock_cannot_fit_finishes(card, time_left):
    card.seconds["stock"], card.most_positions = (lambda n: n * 5e-6), FULL - 1
    with boosted(set=time_left):
        convolve()
        convolve()
        convolve(FULL // 2)
    assert (card.calls("out of memory"), card.calls("kernel", FULL)) == (1, 2)
    assert card.calls("stock", FULL // 2) == 1


@pytest.mark.parametrize("how", ["deterministic", "paused", "compiled"])
def test_it_finishes_where_no_race_could_run(card, how):
    card.seconds["stock"], card.most_positions = (lambda n: n * 5e-6), FULL - 1
    layer, x = torch.nn.Conv3d(4, 4, 3), torch.randn(1, 4, 6, FULL // 32 + 2, 10)
    card.machine.free_bytes = 2 * FULL * 4 * 27 * 4
    model = torch.compile(layer, backend="eager", fullgraph=True) if how == "compiled" else layer
    with boosted(), contextlib.ExitStack() as stack:
        if how == "paused":
            stack.enter_context(conditions.paused("the server is profiling"))
        stack.callback(torch.use_deterministic_algorithms, False)
        torch.use_deterministic_algorithms(how == "deterministic")
        output = model(x)
    assert error_of(output, exact(x, layer.weight, layer.bias)) < 1e-5


def test_the_stock_call_returns_once_there_is_room(card):
    card.seconds["stock"], card.most_positions = (lambda n: n * 5e-6), FULL - 1
    with boosted():
        convolve()
        card.most_positions, card.machine.free_bytes = FULL, 2 * card.machine.free_bytes
        card.ran.clear()
        convolve()
    assert card.ran == [("stock", FULL)]


def test_a_causal_layer_that_stock_cannot_fit_finishes(card):
    card.seconds["stock"], card.most_positions = (lambda n: n * 5e-6), FULL - 1
    layer, x = WanCausalConv3d(4, 4, 3, padding=1), torch.randn(1, 4, 4, FULL // 32, 8)
    with boosted():
        output = layer(x)
        assert process.tally("conv3d", "diffusers.causal-conv").calls == 1
    assert error_of(output, exact(F.pad(x, layer._padding), layer.weight, layer.bias)) < 1e-5


def test_the_sample_shrinks_to_the_free_memory(card):
    card.most_positions, card.machine.free_bytes = SAMPLE // 2, 4 * (SAMPLE // 2) * 4 * 27 * 4
    with boosted():
        convolve()
    assert card.calls("kernel", FULL) == 1


def test_running_out_of_memory_in_training_is_the_programs_error(card):
    card.most_positions = 1
    x, weight, bias = operands((1, 4, 6, 34, 10), 4, dtype=torch.float32)
    with boosted() as boost, torch.enable_grad(), pytest.raises(torch.OutOfMemoryError):
        F.conv3d(x, weight.requires_grad_(), bias)
    assert (boost.warnings, stored()) == ([], [])


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_causal_layer_that_stays_stock_has_one_trial_and_not_two(card, is_compiled):
    card.seconds["stock"] = lambda n: n * 5e-6
    layer = WanCausalConv3d(4, 4, 3, padding=1)
    layer = torch.compile(layer, backend="aot_eager", fullgraph=True) if is_compiled else layer
    with boosted():
        for _ in range(4):
            layer(torch.randn(1, 4, 4, 16, 8))
    assert [result.key.site for result in stored()] == ["diffusers.causal-conv"]


def test_a_first_frames_win_does_not_decide_the_later_ones(card):
    card.seconds = dict.fromkeys(card.seconds, lambda n: n * 1e-4) | {
        "conv2d": lambda n: n * 1.2e-4
    }
    layer, x = WanCausalConv3d(4, 4, 3, padding=1), torch.randn(1, 4, 1, 16, 8)
    with boosted():
        layer(x)
        layer(x, x)  # It still has a frame of padding, which later calls will lack.
    choices = {"first frame" in r.key.shape: r.choice.patch for r in stored()}
    assert choices == {True: "conv3d", False: "stock"}


@pytest.mark.parametrize("is_faster", [True, False])
def test_compiled_code_makes_the_same_choice(card, is_faster):
    card.seconds["stock"] = lambda n: n * (2e-5 if is_faster else 5e-6)
    layer, x, graphs = torch.nn.Conv3d(4, 4, 3), torch.randn(1, 4, 6, 66, 10), []

    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    with boosted():
        output = torch.compile(layer, backend=backend, fullgraph=True)(x)
        assert process.calls("conv3d") == is_faster
    assert ("routed_conv3d" in graphs[0]) == is_faster
    assert error_of(output, exact(x, layer.weight, layer.bias)) < 1e-5
