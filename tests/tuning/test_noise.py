"""The error rates of confirmed verdicts, on a simulated GPU that something else uses in bursts."""

import itertools

import pytest

from rocm_boost.tuning import conditions, pending, timer, verdict
from rocm_boost.tuning.race import MIN_SECONDS, Race
from rocm_boost.tuning.results import STOCK, Candidate, Result
from tests.rig.busy_gpu import BusyGpu

OURS = Candidate("ours")
CALL_SECONDS = (0.0005, 0.003, 0.02, 0.1, 0.5)
SLOWDOWNS = (1.3, 2, 4, None)
SEEDS = 25


def settle(gpu, seconds, speed, monkeypatch):
    """Whether ours is chosen in the end, and after how many races."""
    monkeypatch.setattr(timer, "clock", lambda: gpu.now)
    result, races = Result(None), 0
    while not verdict.is_final(result, [OURS]):
        race = Race({OURS: STOCK})
        samplers = {STOCK: gpu.sampler(seconds), OURS: gpu.sampler(seconds / speed)}
        race.run(samplers, lambda _: None, conditions.SECONDS)
        choice = verdict.winner(race, [OURS], result.choice) or STOCK
        times = {each: race.seconds(each) for each in samplers}
        result = verdict.after_race(result, choice, STOCK, times, is_conclusive=race.is_conclusive)
        gpu.now, races = gpu.now + pending.REST_SECONDS, races + 1
    return result.choice == OURS, races


@pytest.mark.slow
@pytest.mark.parametrize("burst", [0.01, 0.1, 0.5, None], ids=["10ms", "100ms", "500ms", "mixed"])
@pytest.mark.parametrize("busy_share", [0.3, 0.5])
def test_a_slower_candidate_hardly_ever_wins_and_a_win_is_seldom_lost(
    monkeypatch, busy_share, burst
):
    cases = list(enumerate(itertools.product(CALL_SECONDS, SLOWDOWNS, range(SEEDS))))

    def share_of_wins(speed):
        wins = sum(
            settle(BusyGpu(seed, busy_share, burst, slowdown), seconds, speed, monkeypatch)[0]
            for seed, (seconds, slowdown, _) in cases
        )
        return wins / len(cases)

    assert share_of_wins(1 / 1.2) < 0.005
    assert 1 - share_of_wins(1.5) < 0.05


@pytest.mark.parametrize("seconds", [*CALL_SECONDS, 3.0])
@pytest.mark.parametrize("speed", [1 / 1.2, 1.0, 1.1, 1.5])
def test_on_a_quiet_gpu_one_race_is_enough(monkeypatch, seconds, speed):
    assert settle(BusyGpu(0, 0, None, None), seconds, speed, monkeypatch) == (speed > 1, 1)


@pytest.mark.parametrize(("speed", "is_landslide"), [(2, False), (4, True)])
def test_a_landslide_is_final_at_once_despite_noise(monkeypatch, speed, is_landslide):
    gpu = BusyGpu(0, 0.3, 0.01, 2)
    is_chosen, races = settle(gpu, 0.001, speed, monkeypatch)
    assert is_chosen
    assert (races == 1) == is_landslide
    assert (gpu.now - pending.REST_SECONDS < MIN_SECONDS / 2) == is_landslide


@pytest.mark.parametrize(("speed", "is_landslide"), [(1.3, False), (2, True)])
def test_on_a_quiet_gpu_a_smaller_lead_ends_the_race(monkeypatch, speed, is_landslide):
    gpu = BusyGpu(0, 0, None, None)
    assert settle(gpu, 0.001, speed, monkeypatch) == (True, 1)
    assert (gpu.now - pending.REST_SECONDS < MIN_SECONDS / 2) == is_landslide


def test_a_race_outlasts_a_burst_that_would_hide_a_win(monkeypatch):
    gpu = BusyGpu(0, 0, None, None)
    calm = gpu.sampler

    def sampler(seconds):
        return lambda n: calm(0.004)(n) if gpu.now < 0.5 else calm(seconds)(n)

    gpu.sampler = sampler
    assert settle(gpu, 0.003, 1.5, monkeypatch)[0]
