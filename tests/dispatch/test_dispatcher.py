"""Where patches meet: their order, and the host's errors."""

import pytest
import torch
from diffusers.models import attention_dispatch, attention_processor

from tests.rig import sdpa_callers as hosts
from tests.rig.attention import assert_close, reference, tensors
from tests.rig.boost import boosted, no_limits

ORDER = ["attention-kernel", "chunking", "kv-layout"]
SMALL = f"{no_limits('chunking', 'kv-layout')},chunking.rows=8"


def takers(inputs, **variables):
    with boosted(set=SMALL, **variables) as boost:
        output = hosts.dispatcher(*inputs)
    assert_close(output.cpu(), reference(*(tensor.cpu() for tensor in inputs)))
    return [name for name in ("vision-attention", "wide-heads", *ORDER) if boost.calls(name)]


@pytest.mark.parametrize("first", range(len(ORDER)))
def test_one_speed_up_takes_a_call_in_the_stated_order(first, device):
    enabled, disabled = ",".join(reversed(ORDER)), ",".join(ORDER[:first])
    inputs = tensors(32, batch=1, device=device)
    assert takers(inputs, enable=enabled, disable=disabled) == [ORDER[first]]


def test_kv_layout_takes_what_chunking_leaves():
    assert takers(tensors(32), arch="gfx1151") == ["chunking"]
    assert takers(tensors(32, dtype=torch.float16), arch="gfx1151") == ["kv-layout"]


@pytest.mark.parametrize(("head_dim", "repair"), [(72, "vision-attention"), (384, "wide-heads")])
def test_a_repair_comes_before_speed_ups_that_would_call_the_faulty_kernel(
    head_dim, repair, faulty
):
    assert takers(tensors(head_dim), arch="gfx1151", enable="chunking,kv-layout") == [repair]


def dispatch(query, key, value, **options):
    return attention_dispatch.dispatch_attention_fn(query, key, value, **options)


MISTAKES = {
    "mixed dtypes": lambda q, k, v: hosts.direct(q, k.float(), v),
    "mixed devices": lambda q, k, v: hosts.direct(q, k.to("meta"), v),
    "head dims differ": lambda q, k, v: hosts.direct(q, k[..., :8], v),
    "heads differ": lambda q, k, v: hosts.dispatcher(q.repeat(1, 2, 1, 1), k, v),
    "groups do not divide": lambda q, k, v: hosts.direct(q[:, :1], k, v, enable_gqa=True),
    "mask too short": lambda q, k, v: hosts.dispatcher(q, k, v, attn_mask=torch.zeros(2, 19)),
    "mask too tall": lambda q, k, v: hosts.direct(q, k, v, attn_mask=torch.zeros(21, 20)),
    "mask too deep": lambda q, k, v: hosts.direct(q, k, v, attn_mask=torch.zeros(5, 1, 1, 1, 20)),
    "integer mask": lambda q, k, v: hosts.direct(q, k, v, attn_mask=torch.ones(20, 20).long()),
    "dropout above one": lambda q, k, v: hosts.direct(q, k, v, dropout_p=2.0),
    "no tensor": lambda q, k, v: hosts.direct(q, None, v),
    "no value": lambda q, k, v: attention_processor.F.scaled_dot_product_attention(q, k),
    "misspelt keyword": lambda q, k, v: hosts.direct(q, k, v, causal=True),
    "three dimensions": lambda q, k, v: dispatch(q[0].mT, k[0].mT, v[0].mT),
    "three dimensions, heads last": lambda q, k, v: dispatch(q[0], k[0], v[0]),
}


@pytest.mark.parametrize("mistake", MISTAKES)
@pytest.mark.parametrize("head_dim", [32, 72], ids=["speed-ups", "repair"])
def test_the_hosts_errors_pass_through_unchanged(head_dim, mistake):
    inputs = tensors(head_dim)
    with pytest.raises((RuntimeError, TypeError)) as stock:
        MISTAKES[mistake](*inputs)
    with boosted(arch="gfx1151", set=SMALL) as boost:
        hosts.dispatcher(*inputs)
        with pytest.raises(stock.type) as raised:
            MISTAKES[mistake](*inputs)
        hosts.dispatcher(*inputs)
    assert str(raised.value) == str(stock.value)
    assert raised.value.__context__ is None
    assert (boost.calls("chunking") + boost.calls("vision-attention"), boost.warnings) == (2, [])
