"""`paged-attention` at both of vLLM's attention functions."""

import contextlib
import inspect
from unittest import mock

import pytest
import torch

from rocm_boost import runtime
from rocm_boost.calls.paged.call import PagedCall
from rocm_boost.hardware import devices
from rocm_boost.ops import paged_attention as op
from rocm_boost.ops.tiles import AttentionTile, DecodeTile
from rocm_boost.state import process
from rocm_boost.verdicts import State, Why
from tests.rig import paged_hosts as hosts
from tests.rig.boost import boosted, no_limits
from tests.rig.launches import assert_close
from tests.rig.paged import PagedProblem
from tests.rig.paged_hosts import ROCM, TRITON

NAME = "paged-attention"
ON = {"arch": "gfx1151", "enable": NAME}
MIXED = [(1, 45), (20, 53), (0, 0), (3, 19)]
DECODE = [(1, 70), (1, 5)]


@pytest.fixture(params=[ROCM, TRITON])
def site(request):
    hosts.function(request.param)
    return request.param


def given_for(site, sequences=DECODE, **options):
    problem = PagedProblem(sequences, **hosts.LAYOUTS[site] | options)
    return hosts.arguments(site, problem), problem


@contextlib.contextmanager
def launching_nothing():
    """Yield the launches that the host makes, none of which runs."""
    from triton.runtime.interpreter import GridExecutor
    from triton.runtime.jit import JITFunction

    launched = mock.Mock()
    with (
        mock.patch.object(GridExecutor, "__call__", launched),
        mock.patch.object(JITFunction, "run", launched),
    ):
        yield launched


@pytest.mark.parametrize(
    ("sequences", "options"),
    [
        (DECODE, {}),
        (MIXED, {"spare_rows": 2}),
        ([(4, 40), (4, 90)], {"dtype": torch.float16}),
        (MIXED, {"window": 17, "sinks": True}),
        (DECODE, {"page": 48, "padding": 64}),
    ],
    ids=["decode", "mixed", "speculative", "window and sinks", "odd padded pages"],
)
def test_it_gives_the_float64_answer(site, device, sequences, options):
    given, problem = given_for(site, sequences, device=device, **options)
    with boosted(**ON) as boost:
        output = hosts.call(site, given)
    assert (process.tally(NAME, site).calls, boost.warnings) == (1, [])
    assert_close(output, problem.answer())


@pytest.mark.parametrize("window", [None, 1, 17])
def test_it_reads_the_window_the_scale_and_the_cap_as_the_host_does(site, device, window):
    given, _ = given_for(site, [(1, 45), (18, 40)], device=device, window=window)
    for cache in (tensor for tensor in given.values() if isinstance(tensor, torch.Tensor)):
        cache.nan_to_num_()  # Older releases let NaN in from unwritten slots.
    given |= {"sm_scale": 0.2} if site == ROCM else {"softmax_scale": 0.2, "softcap": 3.0}
    stock = hosts.call(site, given).clone()
    with boosted(**ON) as boost:
        assert_close(hosts.call(site, given), stock)
    assert boost.calls(NAME) == 1


def test_interleaved_values(device):
    given, problem = given_for(ROCM, MIXED, device=device, layout="interleaved")
    if not hosts.takes(ROCM, "use_interleaved_v_cache"):
        with boosted(**ON), pytest.raises(TypeError, match="use_interleaved_v_cache"):
            hosts.call(ROCM, given)
        return
    with boosted(**ON) as boost:
        assert_close(hosts.call(ROCM, given), problem.answer())
    assert boost.calls(NAME) == 1


def test_arguments_by_position(site, device):
    given, problem = given_for(site, device=device)
    bound = inspect.signature(hosts.function(site)).bind(**given)
    with boosted(**ON) as boost:
        hosts.function(site)(*bound.args, **bound.kwargs)
    assert boost.calls(NAME) == 1
    assert_close(given.get("out", given.get("output")), problem.answer())


UNSERVED = {
    "alibi_slopes": torch.ones(4),
    "output_scale": torch.ones(()),
    "causal": False,
    "qq_bias": torch.zeros(4, 4),
    "mm_prefix_range": torch.zeros(2, 1, 2, dtype=torch.int32),
    "chunk_lookback": 0,
    "q_descale": torch.ones(()),
    "is_block_table_ptr": True,
}


def test_what_it_does_not_serve_stays_stock_and_says_why(site):
    given, _ = given_for(site)
    unserved = {name: value for name, value in UNSERVED.items() if hosts.takes(site, name)}
    assert len(unserved) >= 3
    for name, value in unserved.items():
        with boosted(**ON) as boost, launching_nothing(), contextlib.suppress(AssertionError):
            hosts.call(site, given | {name: value})
        assert (boost.calls(NAME), boost.warnings) == (0, [])
        assert f"`{name}`" in process.tally(NAME, site).declines[Why.UNSUPPORTED]


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"dtype": torch.float32}, "float16 or bfloat16"), ({"dim": 576}, "head dim")],
)
def test_tensors_that_the_kernels_do_not_take_stay_stock(site, options, reason):
    given, _ = given_for(site, **options)
    with boosted(**ON) as boost, launching_nothing() as launched:
        hosts.call(site, given)
    assert (boost.calls(NAME), boost.warnings, launched.called) == (0, [], True)
    assert reason in process.tally(NAME, site).declines[Why.UNSUPPORTED]


def test_an_8_bit_cache_stays_stock_after_a_16_bit_one_of_its_shape(site):
    given, _ = given_for(site)
    caches = ("k", "v") if site == TRITON else ("key_cache", "value_cache")
    with boosted(**ON) as boost, launching_nothing():
        hosts.call(site, given)
        hosts.call(site, given | {name: given[name].to(torch.float8_e4m3fn) for name in caches})
    assert (boost.calls(NAME), boost.warnings) == (1, [])


def test_a_whole_prompt_passed_as_one_page_stays_stock(site):
    given, _ = given_for(site, [(20, 20)], page=20, spare_pages=0)
    with boosted(**ON) as boost, launching_nothing():
        hosts.call(site, given)
    assert (boost.calls(NAME), boost.warnings) == (0, [])


def test_a_misfit_after_a_good_call_costs_only_itself():
    given, _ = given_for(TRITON)
    longer = torch.cat([given["cu_seqlens_q"], given["cu_seqlens_q"][-1:]])
    with boosted(**ON) as boost, launching_nothing():
        for arguments in (given, given | {"cu_seqlens_q": longer}, given):
            hosts.call(TRITON, arguments)
    assert (boost.calls(NAME), boost.warnings) == (2, [])


@pytest.mark.parametrize(
    ("mode", "sequences", "calls"),
    [("FULL", DECODE, 0), ("FULL", [(9, 9)], 1), ("FULL_AND_PIECEWISE", DECODE, 1)],
)
def test_a_graph_that_may_replay_longer_queries_stays_stock(mode, sequences, calls):
    from vllm.config import CUDAGraphMode
    from vllm.v1.attention.backends import triton_attn

    config = mock.MagicMock(speculative_config=None)
    config.compilation_config.cudagraph_mode = CUDAGraphMode[mode]
    config.compilation_config.cudagraph_capture_sizes = [1, 2]
    config.scheduler_config.max_num_seqs = config.scheduler_config.max_num_batched_tokens = 16
    config.model_config.rswa_window = None
    for size in ("num_attention_heads", "num_kv_heads", "head_size"):
        getattr(config.model_config, f"get_{size}").return_value = 16
    cache = mock.Mock(block_size=16, num_kv_heads=16, head_size=16)
    given, _ = given_for(TRITON, sequences)
    with boosted(**ON), launching_nothing():
        triton_attn.TritonAttentionMetadataBuilder(cache, [], config, torch.device("cpu"))
        with mock.patch.object(devices, "is_capturing", return_value=False):
            hosts.call(TRITON, given)  # Outside a graph, every call says how long it is.
        with mock.patch.object(devices, "is_capturing", return_value=True):
            hosts.call(TRITON, given)
        assert process.calls(NAME) == 1 + calls


def test_batch_invariant_mode_stays_stock(site, monkeypatch):
    given, _ = given_for(site)
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with boosted(**ON) as boost, launching_nothing() as launched:
        hosts.call(site, given)
    assert (boost.calls(NAME), launched.called) == (0, True)


@pytest.mark.parametrize(("settings", "reads"), [({"arch": "gfx942"}, 1), (ON, 2)], ids=str)
def test_only_a_card_that_it_could_serve_pays_for_reading_each_call(site, settings, reads):
    reading = mock.patch.object(
        PagedCall, "signature", autospec=True, side_effect=PagedCall.signature
    )
    with boosted(**settings), launching_nothing() as launched, reading as signature:
        for sequences in (DECODE, MIXED):
            hosts.call(site, given_for(site, sequences, dtype=torch.float32)[0])
    assert signature.call_count == reads
    assert launched.call_count >= 2


@pytest.mark.parametrize("mistake", ["missing", "unknown", "twice"])
def test_a_malformed_call_gets_the_hosts_own_error(site, mistake):
    given, _ = given_for(site)
    args = (next(iter(given.values())),) if mistake == "twice" else ()
    given |= {"colour": 1} if mistake == "unknown" else {}
    if mistake == "missing":
        del given["block_table"]
    with boosted(**ON) as boost, pytest.raises(TypeError, match=hosts.FUNCTIONS[site][1]):
        hosts.function(site)(*args, **given)
    assert boost.warnings == []


def test_the_users_tiles_reach_the_kernels(site):
    given, _ = given_for(site, MIXED)
    values = "block_m=32,block_n=16,warps=2,stages=2,waves_per_eu=3,decode_block_n=32"
    values += ",decode_warps=8,decode_stages=3,decode_programs=5,decode_waves_per_eu=1"
    chosen = ",".join(f"{NAME}.{value}" for value in values.split(","))
    with mock.patch.object(op, "paged_attention") as ours, boosted(**ON, set=chosen):
        hosts.call(site, given)
    assert ours.call_args.kwargs["prefill_tile"] == AttentionTile(32, 16, 2, 2, 3)
    assert ours.call_args.kwargs["decode_tile"] == DecodeTile(32, 8, 3, 5, 1)


@pytest.mark.parametrize("order", [1, -1])
def test_it_shares_a_function_with_unified_tile_and_both_come_out(order):
    given, _ = given_for(TRITON, [(70, 70)])
    stock, lifted = hosts.function(TRITON), no_limits("unified-tile")
    alone = [{"ROCM_BOOST_DISABLE": name} for name in (TRITON, "vllm.unified")][::order]
    for enabled, taker in (("unified-tile", "unified-tile"), (f"unified-tile,{NAME}", NAME)):
        both = {"ROCM_BOOST_ARCH": "gfx1151", "ROCM_BOOST_ENABLE": enabled}
        both |= {"ROCM_BOOST_SET": lifted}
        process.forget()
        with (
            runtime.using(runtime.read_settings(both | alone[0])),
            runtime.using(runtime.read_settings(both)),
            launching_nothing(),
        ):
            hosts.call(TRITON, given)
            assert {process.sites[name].state for name in (TRITON, "vllm.unified")} == {State.ON}
        assert process.calls(taker) == process.calls(NAME) + process.calls("unified-tile") == 1
        assert hosts.function(TRITON) is stock


def test_an_argument_of_a_later_release_keeps_only_its_own_calls_stock(monkeypatch):
    given, _ = given_for(TRITON)
    stock = hosts.function(TRITON)
    signature = inspect.signature(stock)
    added = inspect.Parameter("novel", inspect.Parameter.KEYWORD_ONLY, default=0)
    later = signature.replace(parameters=[*signature.parameters.values(), added])
    monkeypatch.setattr(stock, "__signature__", later, raising=False)
    with boosted(**ON) as boost, launching_nothing():
        hosts.call(TRITON, given | {"novel": 0})
        with pytest.raises(TypeError, match="novel"):  # It has reached the stock function.
            hosts.call(TRITON, given | {"novel": 1})
    assert boost.calls(NAME) == 1


@pytest.mark.parametrize("is_shared", [False, True], ids=["two caches", "one cache"])
def test_a_seeded_call_has_the_programs_layout_and_none_of_its_memory(site, device, is_shared):
    given, _ = given_for(site, device=device)
    caches = ("k", "v") if site == TRITON else ("key_cache", "value_cache")
    if is_shared:  # As since vLLM 0.30, where a page holds its keys and then its values.
        both = torch.stack([given[name].flatten(1) for name in caches], 1)
        given |= {n: both[:, i].view(given[n].shape) for i, n in enumerate(caches)}
    with boosted(**ON), mock.patch.object(PagedCall, "describe", autospec=True) as describe:
        describe.side_effect = MemoryError
        with launching_nothing():
            hosts.call(site, given)
    (call,) = describe.call_args.args
    seeded = call.seeded(
        {"longest": 12, "tokens": 20, "sequences": 3, "context": 40, "first_context": 70}
    )
    spec = seeded.describe()
    assert (spec.shape, spec.unsupported) == (call.describe().shape, None)
    assert spec.sizes == {"longest": 12, "tokens": 20, "sequences": 3}
    own = {t.untyped_storage().data_ptr() for t in call.tensors().values() if t is not None}
    for name, tensor in seeded.tensors().items():
        assert tensor is None or tensor.untyped_storage().data_ptr() not in own, name
    assert all(seeded.arguments[name].stride() == given[name].stride() for name in caches)
    for name in caches:  # Triton then compiles the code that the program's own cache will get.
        assert seeded.arguments[name].ptr_range() == given[name].untyped_storage().nbytes()
    seeded.stock()
    ours = op.paged_attention(**seeded.on_scratch_output().tensors(), max_queries=12)
    assert_close(ours, seeded.output(None))
