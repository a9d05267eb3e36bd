"""kv-layout: its gate, its guards and its output."""

import pytest
import torch

from tests.rig import sdpa_callers as hosts
from tests.rig.attention import assert_close, fused_kernel, reference, tensors
from tests.rig.boost import boosted

SMALL = "kv-layout.min_tokens=0"


def is_copied(queries=5120, keys=5120, head_dim=128, dtype=torch.bfloat16):
    query, key = (
        torch.zeros(1, n, 2, head_dim, dtype=dtype).transpose(1, 2) for n in (queries, keys)
    )
    with fused_kernel(lambda query: query) as seen:
        hosts.dispatcher(query, key, key)
    return seen[0].is_contiguous()


@pytest.mark.parametrize(
    ("variables", "copied"),
    [
        ({"arch": "gfx1151"}, True),
        ({"arch": "gfx1150"}, False),
        ({"arch": "gfx1201"}, False),
        ({"arch": "gfx1201", "enable": "kv-layout"}, True),
        ({"arch": "gfx1151", "enable": "kv-layout", "disable": "kv-layout"}, False),
        ({"arch": "gfx1151", "set": "kv-layout.min_tokens=6000"}, False),
    ],
    ids=str,
)
def test_is_on_for_gfx1151_unless_told_otherwise(variables, copied):
    with boosted(**variables) as boost:
        assert is_copied() == is_copied(dtype=torch.float16) == copied
    assert boost.calls("kv-layout") == 2 * copied


@pytest.mark.parametrize("enable", [None, "kv-layout"])
@pytest.mark.parametrize(
    "shape", [{"queries": 5119}, {"keys": 77}, {"head_dim": 64}, {"dtype": torch.float32}], ids=str
)
def test_shapes_where_it_loses_stay_as_they_are(shape, enable):
    with boosted(arch="gfx1151", enable=enable):
        assert not is_copied(**shape)


@pytest.mark.parametrize("call", [hosts.dispatcher, hosts.direct])
@pytest.mark.parametrize(
    "options",
    [{}, {"is_causal": True, "scale": 0.2}, {"attn_mask": torch.arange(30).expand(20, 30) % 3 > 0}],
    ids=["plain", "causal", "mask"],
)
def test_matches_float64_in_the_stock_layout(call, options, fused):
    inputs, options = tensors(128, keys=30, heads=4, kv_heads=2), {**options, "enable_gqa": True}
    with boosted(arch="gfx1151", set=SMALL) as boost:
        output = call(*inputs, **options)
    assert (boost.calls("kv-layout"), fused[0].is_contiguous()) == (1, True)
    assert_close(output, reference(*inputs, **options))
    assert output.stride() == call(*inputs, **options).stride()


def test_guards_hold_even_when_enabled():
    with boosted(enable="kv-layout", set=SMALL) as boost:
        hosts.dispatcher(*tensors(128))
        hosts.dispatcher(*(tensor.contiguous() for tensor in tensors(128)))
        hosts.dispatcher(*tensors(128, grad=True))
        hosts.dispatcher(*tensors(128), dropout_p=0.1)
    assert (boost.calls("kv-layout"), boost.warnings) == (1, [])


def test_a_call_that_fits_only_without_the_copies_still_runs():
    def too_large(query):
        if query.is_contiguous():
            raise torch.OutOfMemoryError("HIP out of memory")

    inputs = tensors(128)
    with boosted(arch="gfx1151", set=SMALL) as boost, fused_kernel(too_large) as seen:
        assert_close(hosts.dispatcher(*inputs), reference(*inputs))
    assert (len(seen), boost.warnings) == (2, [])
