"""When a trial may not run, and how it ends when something goes wrong."""

import contextlib
import os

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from rocm_boost.bench import workloads
from rocm_boost.calls.launch.specs import PrefillSpec
from rocm_boost.calls.matmul import MatmulSpec
from rocm_boost.calls.sdpa.spec import SdpaSpec
from rocm_boost.hardware import devices
from rocm_boost.tuning import conditions
from tests.rig.boost import boosted, no_limits


@pytest.mark.parametrize(
    ("card", "tuning", "expected"),
    [
        *((card, "", True) for card in ("gfx1100", "gfx1150", "gfx1200", "gfx1250")),
        *((card, "", False) for card in ("gfx942", "gfx1030", "gfx906:xnack-", "gfx1300")),
        ("gfx942", "1", True),
    ],
)
def test_trials_run_by_default_only_on_new_cards(scripted, card, tuning, expected):
    scripted.machine.cards = [card]
    with boosted(tuning=tuning):
        scripted.call()
        assert bool(scripted.stored()) == expected


@contextlib.contextmanager
def setting(owner, name, value):
    before = getattr(owner, name)
    setattr(owner, name, value)
    yield
    setattr(owner, name, before)


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


MOMENTS = {
    "capture": lambda machine: setting(machine, "capturing", True),
    "deterministic": lambda _: deterministic(),
    "profiling": lambda _: conditions.paused("a test"),
    "cpu": lambda machine: setting(machine, "tensors_on", -1),
    "memory": lambda machine: setting(machine, "free_bytes", 2**20),
}


@pytest.mark.parametrize("moment", MOMENTS)
def test_a_bad_moment_postpones_without_waiting_for_the_gpu(scripted, moment):
    with boosted(arch="gfx1100"):
        with MOMENTS[moment](scripted.machine):
            scripted.assert_right(scripted.call())
        assert set(scripted.ran) <= {"stock"}
        assert scripted.machine.synchronized == []
        assert not any(result.timings for result in scripted.stored())
        scripted.call()
        assert any(result.choice for result in scripted.stored())


def test_no_trial_with_gradients_or_on_small_calls(scripted):
    with boosted():
        scripted.call([tensor.requires_grad_() for tensor in scripted.inputs()])
        scripted.call(tokens=60)
        assert (scripted.ran, scripted.stored()) == ([], [])


def test_batch_invariant_mode_uses_no_measurement(scripted, monkeypatch):
    scripted.seconds["kernel"] = 5e-3
    with boosted():
        scripted.call()
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with boosted():
        scripted.call()
        assert scripted.ran == []


def test_endless_postponement_stops_costing_anything(scripted):
    scripted.seconds["stock"] = 1e-3
    with boosted():
        with setting(scripted.machine, "free_bytes", 2**20):
            for tokens in range(530, 600):
                scripted.call(tokens=tokens)
        scripted.call()
        assert scripted.stored() == []
        scripted.now += 3
        scripted.call()
        assert scripted.stored()


@pytest.mark.parametrize(("limit", "started"), [("", 1), ("trial.seconds=100", 3)])
def test_no_further_candidate_after_ten_seconds(scripted, limit, started):
    scripted.seconds["kernel"] = 10.0
    with boosted(set=limit):
        scripted.call()
        assert len(set(scripted.ran) - {"stock"}) == started
        assert scripted.choice() == "stock"


@pytest.mark.parametrize(("limit", "trials"), [("", 2), ("trial.total_seconds=1", 1)])
def test_no_further_trial_after_a_minute(scripted, limit, trials):
    scripted.seconds["kernel"] = 6.0
    with boosted(set=limit):
        for head_dim in (16, 24, 32, 40, 48):
            scripted.call(head_dim=head_dim)
        assert (len(scripted.stored()), scripted.ran) == (trials, ["stock"])


def out_of_memory(_):
    raise torch.cuda.OutOfMemoryError("HIP out of memory")


def test_out_of_memory_ends_the_trial_and_not_the_program(scripted):
    scripted.faults["chunking"] = out_of_memory
    with boosted() as boost:
        scripted.assert_right(scripted.call())
        scripted.call()
        assert (scripted.ran, scripted.choice(), boost.warnings) == ([], None, [])
    scripted.faults, scripted.seconds["chunking"] = {}, 5e-3
    with boosted():
        scripted.call()
        assert scripted.choice() == "chunking"


def test_an_interrupt_blames_no_candidate(scripted):
    def interrupt(_):
        raise KeyboardInterrupt

    scripted.faults["chunking"] = interrupt
    with boosted():
        with pytest.raises(KeyboardInterrupt):
            scripted.call()
        assert scripted.outcomes() == {}


def test_the_hosts_own_error_passes_through_a_trial(scripted):
    query, key, value = scripted.inputs()
    with boosted() as boost, pytest.raises(RuntimeError, match="same dtype") as raised:
        scripted.call([query, key.half(), value])
    assert (raised.value.__context__, boost.warnings) == (None, [])


def test_where_the_score_matrix_cannot_fit_a_checked_candidate_runs_untimed(scripted):
    def fits_in_memory(output):
        return output if output.size(2) < 300 else out_of_memory(output)

    scripted.machine.free_bytes, scripted.faults["stock"] = 2**22, fits_in_memory
    with boosted(), sdpa_kernel(SDPBackend.MATH):
        scripted.assert_right(scripted.call())
        assert (scripted.choice(), scripted.outcomes()) == ("chunking", {"chunking": "untimed"})


@contextlib.contextmanager
def another_process_timing():
    """A forked child holds the card's lock. It would block us for ever if we waited."""
    (ready_in, ready_out), (done_in, done_out) = os.pipe(), os.pipe()
    if (child := os.fork()) == 0:
        try:
            with conditions.sole_use(devices.get(0)) as alone:
                os.write(ready_out, bytes([alone]))
                os.read(done_in, 1)
        finally:
            os._exit(0)
    try:
        assert os.read(ready_in, 1) == b"\1"
        yield
    finally:
        os.write(done_out, b"x")
        os.waitpid(child, 0)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_processes_on_one_gpu_neither_time_at_once_nor_wait(scripted):
    with boosted():
        with another_process_timing():
            scripted.call()
            assert (scripted.ran, scripted.stored()) == (["stock"], [])
        scripted.call()
        assert scripted.stored()


def test_every_length_of_a_server_makes_few_classes():
    card, lengths = devices.Device(0, "card"), range(1, 32769, 7)
    prefills = {
        PrefillSpec(card, "bfloat16", 32, 8, 128, length * count, count, length, True, False).size
        for length in lengths
        for count in (1, 2, 64)
    }
    attentions = {
        SdpaSpec(card, "bfloat16", 128, batch, 32, 8, length, length).size
        for length in lengths
        for batch in (1, 2, 64)
    }
    layers = ((19456, 2560), (2560, 9728), (6144, 2560), (2560, 4096))
    matmuls = {
        (call.shape, call.size)
        for call in (MatmulSpec(card, "bfloat16", m, n, k) for m in lengths for n, k in layers)
        if call.size
    }
    assert [len(prefills - {None}), len(attentions - {None}), len(matmuls)] == [10, 11, 20]


def test_a_no_from_a_call_that_fitted_does_not_doom_one_that_cannot(scripted):
    with boosted(), sdpa_kernel(SDPBackend.MATH):
        scripted.call()
        scripted.machine.free_bytes = 2**22
        scripted.call(tokens=700)
        assert scripted.ran[-1] == "chunking"


def test_trials_that_come_to_nothing_are_soon_given_up_aloud(scripted):
    scripted.seconds["stock"], scripted.faults["stock"] = 2.0, lambda output: output * torch.nan
    with boosted() as boost:
        scripted.call()
        scripted.call()
        assert scripted.ran == []
    (line,) = boost.warnings
    assert "gave up" in line


@pytest.mark.parametrize(("card", "rows"), [("gfx1100", [600]), ("gfx1201", [512, 88])])
def test_the_programs_own_sdpa_gets_no_trial_and_no_new_keyword(scripted, monkeypatch, card, rows):
    real, seen = torch.nn.functional.scaled_dot_product_attention, []

    def own(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False):
        seen.append(query.size(2))
        return real(query, key, value, attn_mask, dropout_p, is_causal)

    job = workloads.build(
        "diffusers:processor", "cpu", "bfloat16", tokens=600, heads=2, head_dim=32
    )
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", own)
    with boosted(arch=card, set=no_limits("chunking")) as boost:
        job.run()
        assert (seen, scripted.stored(), boost.warnings) == (rows, [], [])
        monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", real)
        job.run()
        assert scripted.stored()


@pytest.mark.parametrize(("head_dim", "way"), [(32, "chunking"), (72, "unfused")])
def test_a_dispatch_mode_sees_all_the_work_once(scripted, head_dim, way):
    settings = {"arch": "gfx1151", "enable": "attention-kernel", "set": no_limits("chunking")}
    with boosted(**settings), FlopCounterMode(display=False):
        scripted.call(head_dim=head_dim)
        assert (scripted.ran, scripted.stored()) == ([way], [])
