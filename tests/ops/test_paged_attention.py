"""The paged attention kernels on their own, against float64."""

import pytest
import torch

from rocm_boost.ops import paged_plan, tiles
from rocm_boost.ops.paged_attention import paged_attention
from rocm_boost.ops.tiles import AttentionTile, DecodeTile
from tests.rig.paged import LAYOUTS, PagedProblem

DECODE = [(1, 150), (0, 0), (1, 1), (1, 64), (1, 0)]
SPECULATIVE = [(8, 131), (3, 3), (0, 20), (1, 70)]
PREFILL = [(70, 171)]
MIXED = [(1, 90), (40, 40), (0, 0), (5, 77), (19, 115), (1, 3), (0, 0)]
STEPS = {"decode": DECODE, "speculative": SPECULATIVE, "prefill": PREFILL, "mixed": MIXED}
each_step = pytest.mark.parametrize("sequences", STEPS.values(), ids=STEPS)
decode_and_prefill = pytest.mark.parametrize(
    "sequences", [[(2, 75), (1, 20)], [(21, 90)]], ids=["decode", "prefill"]
)


def assert_right(problem, output):
    """Rounding the weights and the output explains an error of one unit."""
    unit = torch.finfo(output.dtype).eps * problem.answer(sizes=True) + 1e-7
    assert ((output.double() - problem.answer()).abs() / unit).max() < 1.5


@pytest.fixture
def check(device):
    def check(sequences, launch=None, **options):
        problem = PagedProblem(sequences, device=device, **{"heads": 2, "kv_heads": 1, **options})
        assert_right(problem, paged_attention(**problem.arguments(), **(launch or {})))

    return check


@each_step
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_step_in_each_layout(check, sequences, layout):
    check(sequences, layout=layout, heads=4, kv_heads=2, new_tokens=layout == "packed")


@each_step
def test_float16(check, sequences):
    check(sequences, dtype=torch.float16, layout="packed", new_tokens=True)


@each_step
@pytest.mark.parametrize(("window", "new_tokens"), [(1, False), (7, True), (100, False)])
def test_a_window(check, sequences, window, new_tokens):
    check(sequences, window=window, new_tokens=new_tokens)


def test_a_window_over_many_new_tokens(check):
    launch = {"prefill_tile": AttentionTile(16, 16, 4, 1)}
    check([(100, 133)], launch, window=60, new_tokens=True)


@each_step
def test_sinks_and_a_soft_cap(check, sequences):
    check(sequences, sinks=True, softcap=3.0, window=50)


@decode_and_prefill
@pytest.mark.parametrize("dim", [16, 72, 96, 128, 224, 256, 320, 504, 512])
def test_head_dims(check, sequences, dim):
    check(sequences, dim=dim, layout="packed" if dim % 32 else "token-major")


@decode_and_prefill
@pytest.mark.parametrize(("heads", "kv_heads"), [(2, 2), (3, 1), (14, 2), (20, 1)])
def test_any_grouping_of_heads(check, sequences, heads, kv_heads):
    check(sequences, heads=heads, kv_heads=kv_heads)


@decode_and_prefill
@pytest.mark.parametrize(
    ("page", "layout"),
    [(1, "token-major"), (5, "packed"), (24, "interleaved"), (64, "interleaved"), (544, "packed")],
)
def test_pages_of_any_size_with_padded_strides(check, sequences, page, layout):
    check(sequences, page=page, layout=layout, padding=24 + page % 2)


@pytest.mark.parametrize(
    ("dim", "page", "block_n"), [(64, 16, 16), (72, 5, 16), (120, 16, 32), (320, 544, 16)]
)
def test_one_warp_loads_packed_keys_by_pack(check, dim, page, block_n):
    launch = {"decode_tile": DecodeTile(block_n, 1, 1, 1)}
    options = {"layout": "packed", "new_tokens": True, "padding": 24 + page % 2, "window": 90}
    check([(3, 120), (1, 37)], launch, dim=dim, page=page, **options)


@pytest.mark.parametrize("programs", [1, 3, 64])
def test_any_count_of_splits(check, programs):
    check([(1, 700), (1, 17)], {"decode_tile": DecodeTile(16, 4, 1, programs)})


def test_a_long_sequence_among_short_ones_takes_the_spare_splits(check):
    check([(1, 4200), *[(1, 5)] * 11], {"decode_tile": DecodeTile(64, 4, 1, 1)})


@decode_and_prefill
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("new_tokens", [False, True])
def test_an_early_key_that_scores_far_above_the_rest(device, sequences, dtype, new_tokens):
    problem = PagedProblem(sequences, device=device, dtype=dtype, new_tokens=new_tokens)
    problem.keys[0][1] = 16 * problem.query[0, ::2]
    assert_right(problem, paged_attention(**problem.arguments()))


@each_step
def test_rows_outside_every_sequence_keep_their_contents(device, sequences):
    problem = PagedProblem(sequences, device=device, heads=2, kv_heads=1, spare_rows=3)
    out = torch.full_like(problem.query, 7)
    assert paged_attention(**problem.arguments(), out=out) is out
    assert (out[-3:] == 7).all()
    out[-3:] = 0
    assert_right(problem, out)


@decode_and_prefill
def test_pages_outside_the_window_are_never_looked_up(device, sequences):
    problem = PagedProblem(sequences, device=device, window=10)
    arguments = problem.arguments()
    problem.table[0, :3] = 2**30
    assert_right(problem, paged_attention(**arguments))


@pytest.mark.parametrize("count", [5, 21])
def test_new_tokens_need_no_pages(device, count):
    problem = PagedProblem([(count, 128 + count), (1, 128)], device=device, new_tokens=True)
    arguments = problem.arguments() | {"page_table": problem.table[:, :8]}
    assert_right(problem, paged_attention(**arguments))


@decode_and_prefill
def test_strided_tensors_and_wide_integers(device, sequences):
    problem = PagedProblem(sequences, device=device, new_tokens=True)
    arguments = problem.arguments()
    for name in ("query", "new_keys"):  # Slices of a fused projection.
        arguments[name] = torch.cat([arguments[name]] * 3, 1)[:, : arguments[name].size(1)]
    for name in ("page_table", "starts", "lengths"):
        arguments[name] = arguments[name].long().repeat_interleave(2, -1)[..., ::2]
    out = torch.zeros_like(problem.query).mT.contiguous().mT
    assert_right(problem, paged_attention(**arguments, out=out))


@pytest.mark.parametrize("count", [1, 4, 30])
@pytest.mark.parametrize("starts", [(0, 0, 0), (0, 1, 2)])
def test_a_warm_ups_made_up_lengths_give_finite_output(device, count, starts):
    arguments = PagedProblem([(count, 40)] * 2, device=device).arguments()
    arguments["starts"] = arguments["starts"].new_tensor(starts) * count
    arguments["lengths"].fill_(1)
    assert paged_attention(**arguments).isfinite().all()


@pytest.mark.parametrize("layout", LAYOUTS[:2])
@decode_and_prefill
def test_a_cache_past_2_to_the_31_elements(device, layout, sequences):
    problem = PagedProblem(sequences, device=device, layout=layout)
    arguments = problem.arguments()
    pages, size = len(arguments["key_cache"]), arguments["key_cache"][0].numel()
    # The system backs only the pages that are touched.
    memory = problem.query.new_empty(pages, 2**31 // (pages - 2))
    for name, first in (("key_cache", 0), ("value_cache", size)):
        cache = arguments[name]
        arguments[name] = memory[:, first : first + size].view(cache.shape).copy_(cache)
    assert_right(problem, paged_attention(**arguments))


@pytest.mark.parametrize(("sequences", "count", "dim"), [(1, 8, 512), (16, 8, 256), (256, 1, 128)])
def test_scratch_memory_is_bounded(monkeypatch, device, sequences, count, dim):
    sizes = []
    monkeypatch.setattr("rocm_boost.ops.launch.Launch.run", lambda *_: None)
    monkeypatch.setattr(paged_plan, "new_scratch", lambda size, _: sizes.append(size))
    problem = PagedProblem([(count, 8)] * sequences, device=device, heads=64, dim=dim)
    arguments = problem.arguments() | {"page_table": problem.table.repeat(1, 4096)}
    paged_attention(**arguments, decode_tile=DecodeTile(16, 4, 1, 4096))
    assert 0 < 4 * sizes[0] <= tiles.MAX_SCRATCH_BYTES


def test_under_torch_compile(device):
    problem = PagedProblem([(1, 40), (9, 30)], device=device)
    compiled = torch.compile(paged_attention, fullgraph=True, backend="aot_eager")
    assert_right(problem, compiled(**problem.arguments()))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("count", [1, 4, 40])
def test_one_captured_graph_is_right_for_every_length(layout, count):
    def problem(sequences):
        pages = sum(-(-length // 16) for _, length in sequences)
        tokens = sum(queries for queries, _ in sequences)
        made = PagedProblem(
            sequences,
            device="cuda",
            layout=layout,
            spare_pages=3000 - pages,
            spare_rows=3 * count - tokens,
        )
        made.table = torch.nn.functional.pad(made.table, (0, 2100 - made.table.size(1)))
        return made

    held = problem([(count, count)] * 3).arguments()
    paged_attention(**held)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = paged_attention(**held)
    for sequences in (
        [(count, 33000), (1, 700), (count, 41)],
        [(1, 1), (count, 2049), (0, 0)],
        [(0, 0), (0, 0), (count, 512)],
    ):
        later = problem(sequences)
        for name, value in later.arguments().items():
            if isinstance(value, torch.Tensor):
                held[name].copy_(value)
        graph.replay()
        assert_right(later, output)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda a: {"query": a["query"].float()}, "query must be float16 or bfloat16"),
        (lambda a: {"query": a["query"][0]}, r"query must be \[tokens, heads, head_dim\]"),
        (lambda a: {"query": a["query"][..., :32]}, "one head dim"),
        (lambda a: {"query": a["query"][:, :3]}, "a multiple of the cache's"),
        (lambda a: {"key_cache": a["key_cache"][0]}, "not the dimensions of a paged cache"),
        (lambda a: {"value_cache": a["value_cache"][:, :8]}, "keys and values must agree"),
        (lambda a: {"value_cache": a["value_cache"].half()}, "value_cache is torch.float16"),
        (lambda a: {"out": a["query"][:, :1]}, "out must have shape"),
        (lambda a: {"starts": a["starts"][:-1]}, r"starts must have shape \(3,\)"),
        (lambda a: {"lengths": a["lengths"].float()}, "lengths must be a 1-D int32"),
        (lambda a: {"page_table": a["page_table"][:1]}, "a row for each sequence"),
        (lambda a: {"page_table": a["page_table"].float()}, "page_table must be an int32"),
        (lambda a: {"new_keys": a["query"][:, :2]}, "must be given together"),
        (lambda a: dict.fromkeys(("new_keys", "new_values"), a["query"]), "new_keys must have"),
        (lambda a: {"sinks": a["query"][0, 0]}, r"sinks must have shape \(4,\)"),
        (lambda a: {"max_queries": -1}, "must not be negative"),
        (lambda a: {"window": 0}, "window must be None or positive"),
        (lambda a: {"scale": float("nan")}, "scale must be None or positive"),
        (lambda a: {"decode_tile": DecodeTile(24, 4, 1, 1)}, "powers of two"),
    ],
)
def test_bad_input_names_its_cause(device, change, cause):
    arguments = PagedProblem([(1, 20), (1, 9)], device=device).arguments()
    with pytest.raises(ValueError, match=cause):
        paged_attention(**arguments | change(arguments))
