"""Masked calls through the hosts: who takes them, and how trials tell them apart."""

import dataclasses

import diffusers
import pytest
import torch
import transformers
from diffusers.models.attention_dispatch import dispatch_attention_fn

from rocm_boost.calls.sdpa.call import SdpaCall
from rocm_boost.calls.sdpa.stock import SDPA
from rocm_boost.state import process
from tests.rig import sdpa_callers as hosts
from tests.rig.attention import assert_close, compiled, error, reference, tensors
from tests.rig.boost import boosted, no_limits

KERNEL = "attention-kernel"
both_patches = pytest.mark.parametrize("patch", [KERNEL, "chunking"])


def enabling(patch):
    return boosted(enable=patch, set=f"{no_limits('chunking')},chunking.rows=8")


def masks(device="cpu"):
    """One of each kind, for 2 x 2 heads x 20 x 24 scores."""
    bias = torch.randn(2, 2, 20, 24, generator=torch.Generator().manual_seed(0)).to(device)
    keys = (torch.arange(24) < torch.tensor([[24], [7]]))[:, None, None].to(device)
    lowest = torch.finfo(torch.bfloat16).min
    return {
        "boolean mask of keys": keys,
        "additive mask of keys": (~keys).bfloat16() * lowest,
        "boolean mask of keys for each head": bias[:, :, :1] > -1,
        "boolean mask of scores": bias[0, 0] > -1,
        "additive mask of scores": bias[:, :1].bfloat16(),
        "additive mask of scores for each head": bias.bfloat16(),
    }


def call_with(mask, *, causal=False, **shape):
    inputs = tensors(32, **{"keys": 24, **shape})
    return SdpaCall(*inputs, mask, 0.0, causal, None, False, None, SDPA)


def own_call(*inputs, **options):
    return torch.nn.functional.scaled_dot_product_attention(*inputs, **options)


@both_patches
@pytest.mark.parametrize("call", [hosts.dispatcher, hosts.transformers, own_call])
def test_every_kind_matches_float64_in_the_stock_layout(patch, call, device):
    inputs, given = tensors(32, keys=24, device=device), list(masks(device).values())
    given.append(given[0].expand(2, 2, 20, 24))
    with enabling(patch) as boost:
        outputs = [call(*inputs, attn_mask=mask) for mask in given]
    taken = process.tally(patch, "torch.sdpa").calls if call is own_call else boost.calls(patch)
    assert (taken, boost.warnings) == (len(given), [])
    for mask, output in zip(given, outputs, strict=True):
        assert_close(output, reference(*inputs, mask))
        assert output.stride() == call(*inputs, attn_mask=mask).stride()


@both_patches
@pytest.mark.parametrize(
    "change",
    [
        lambda mask: {"attn_mask": mask.clone().requires_grad_()},
        lambda mask: {"attn_mask": mask, "is_causal": True},
        lambda mask: {"attn_mask": mask[0]},
        lambda mask: {"attn_mask": mask[None, None, None]},
        lambda mask: {"attn_mask": torch.cat([mask, mask])},
        lambda mask: {"attn_mask": mask.half()},
    ],
    ids=["gradients", "causal", "1-D", "5-D", "too tall", "another dtype"],
)
def test_other_masks_get_stocks_answer_or_its_error(patch, change, device):
    def outcome():
        try:
            return hosts.direct(*inputs, **change(mask)).tolist()
        except (RuntimeError, IndexError) as raised:
            return str(raised)

    inputs, mask = tensors(32, device=device), torch.eye(20, device=device).bfloat16()
    stock = outcome()
    with enabling(patch) as boost:
        hosts.direct(*inputs, attn_mask=mask)  # Its plan must not serve the other.
        assert outcome() == stock
    assert (boost.calls(patch), boost.warnings) == (1, [])


def test_each_kind_has_a_class_of_its_own_and_older_names_keep_their_meaning():
    def shape(*args, **options):
        return call_with(*args, **options).describe().shape.removeprefix("bfloat16, 2 heads of 32")

    for name, mask in masks().items():
        assert shape(mask) == shape(mask.expand(2, 2, 20, 24)) == f", {name}"
    assert shape(torch.zeros(20, 24)) == ", float32 mask of scores"
    assert (shape(None), shape(torch.zeros(20, 24), causal=True)) == ("", ", causal, masked")


def test_rows_that_cannot_be_loaded_as_vectors_have_a_class_of_their_own():
    def size(mask):
        return dataclasses.replace(call_with(mask).describe(), queries=4096, keys=4096).size

    assert "mask" not in size(torch.zeros(20, 24))
    assert "mask unaligned" in size(torch.zeros(20, 25)[:, :24])


def test_a_trial_counts_the_masks_memory():
    mask = masks()["additive mask of scores for each head"]
    assert call_with(mask).describe().nbytes - call_with(None).describe().nbytes == mask.nbytes


@pytest.mark.parametrize("keys", [3, 200, 203])
def test_a_seeded_mask_keeps_its_kind_and_hides_a_few_keys_but_no_whole_row(keys):
    given = [*masks().values(), torch.zeros(20, 25)[:, :24], torch.zeros(24).expand(2, 2, 20, 24)]
    for mask in given:
        call = call_with(mask)
        seeded = call.seeded({"batch": 3, "queries": 30, "keys": keys})
        assert seeded.describe().mask == call.describe().mask is not None
        seen = seeded.mask if mask.dtype == torch.bool else seeded.mask > -torch.inf
        assert seen.any(-1).all()
        if keys > 3:
            assert not seen[..., 1].any()
            assert not seen[..., -1].any()
            assert seen.float().mean() > (0.6 if seeded.describe().mask.has_rows else 0.95)


@pytest.mark.parametrize("shape", [(2, 4, 300, 24), (300, 24), (2, 1, 1, 24)], ids=str)
def test_a_slice_for_a_trial_takes_its_part_of_the_mask(shape, monkeypatch):
    monkeypatch.setattr(SdpaCall, "backend", lambda _: "math")
    call = call_with(torch.randn(shape).bfloat16(), queries=300, heads=4)
    whole = reference(*call.inputs(), call.mask)
    for part in (call.slice_if_oversized(10**5), call.slice_under_repair(10**5)):
        batch, heads, queries, _ = part.query.shape
        assert queries < 300
        assert_close(part.stock(), whole[:batch, :heads, :queries])
        assert part.seeded({}).stock().shape == part.query.shape


def trial_inputs(scripted, tokens=600):
    """The scripted kernel takes the mask too, and is the fastest way."""
    scripted.kernel = lambda *inputs, mask, **_: reference(*inputs, mask).bfloat16()
    scripted.seconds["kernel"] = 5e-3
    return scripted.inputs(tokens), (torch.arange(tokens) < 500)[None, None, None]


def test_each_kind_gets_a_trial_of_its_own(scripted):
    inputs, keys = trial_inputs(scripted)
    with boosted(disable="chunking,kv-layout") as boost:
        for _ in range(2):  # The second call leaves a plan, which must not serve the other kind.
            dispatch_attention_fn(*inputs, keys)
        scripted.seconds["kernel"] = 5e-2
        scripted.rest()
        dispatch_attention_fn(*inputs, keys.repeat(1, 1, 600, 1))
    choices = {r.key.shape.rpartition(", ")[2]: r.choice.patch for r in scripted.stored()}
    assert choices == {"boolean mask of keys": KERNEL, "boolean mask of scores": "stock"}
    assert (boost.calls(KERNEL), boost.warnings) == (2, [])


def test_a_seeded_mask_exposes_a_kernel_that_ignores_it(scripted):
    inputs, keys = trial_inputs(scripted)
    scripted.kernel = lambda *inputs, **_: reference(*inputs).bfloat16()
    with boosted(disable="chunking,kv-layout"):
        dispatch_attention_fn(*inputs, torch.ones_like(keys))
    assert (scripted.choice(), scripted.outcomes()[KERNEL]) == ("stock", "wrong")


def test_a_graph_for_any_length_finds_the_win_of_its_kind_of_mask(scripted):
    inputs, keys = trial_inputs(scripted)
    with boosted(disable="chunking,kv-layout"):
        dispatch_attention_fn(*inputs, keys)
    with boosted(disable="chunking,kv-layout,trial") as boost:
        compiled(dispatch_attention_fn, backend="eager", dynamic=True)(*inputs, keys)
    assert boost.calls(KERNEL) == 1


def normal(*shape):
    return torch.randn(shape).bfloat16()


def chroma(mask_dtype):
    """Its pipeline passes ones and zeros in the model's dtype, which SDPA adds to the scores."""
    model = diffusers.ChromaTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=8,
        axes_dims_rope=(8, 4, 4),
        approximator_num_channels=8,
        approximator_hidden_dim=8,
        approximator_layers=1,
    )
    image, text = normal(2, 16, 4), normal(2, 8, 8)
    seen = torch.arange(24) < torch.tensor([[6], [2]])
    seen[:, 8:] = True

    def run(to):
        mask = to(seen if mask_dtype == torch.bool else seen.bfloat16())
        ids = {"img_ids": to(torch.zeros(16, 3)), "txt_ids": to(torch.zeros(8, 3))}
        timestep = to(torch.zeros(2))
        return model(to(image), to(text), timestep, **ids, attention_mask=mask).sample

    return model, run, 2


def hunyuan_video():
    """The refiner has a mask of scores, and the blocks have one of keys."""
    model = diffusers.HunyuanVideoTransformer3DModel(
        in_channels=4,
        out_channels=4,
        num_attention_heads=2,
        attention_head_dim=16,
        num_layers=1,
        num_single_layers=1,
        num_refiner_layers=1,
        guidance_embeds=False,
        text_embed_dim=8,
        pooled_projection_dim=8,
        rope_axes_dim=(8, 4, 4),
    )
    seen = (torch.arange(12) < torch.tensor([[9], [2]])).long()
    inputs = (normal(2, 4, 1, 4, 4), torch.zeros(2), normal(2, 12, 8), seen, normal(2, 8))
    return model, lambda to: model(*map(to, inputs)).sample, 3


def z_image():
    """With guidance, its batch has two prompts of different lengths."""
    model = diffusers.ZImageTransformer2DModel(
        in_channels=4,
        dim=32,
        n_layers=1,
        n_refiner_layers=1,
        n_heads=2,
        n_kv_heads=2,
        cap_feat_dim=8,
        axes_dims=[8, 4, 4],
        axes_lens=[128, 8, 8],
    )
    for token in (model.x_pad_token, model.cap_pad_token):
        torch.nn.init.normal_(token)
    images, prompts = normal(2, 4, 1, 8, 8), [normal(40, 8), normal(5, 8)]

    def run(to):
        output = model(list(to(images)), to(torch.zeros(2)), [to(each) for each in prompts])
        return torch.stack(output.sample)

    return model, run, 3


def padded_batch():
    config = transformers.BertConfig(
        vocab_size=32, hidden_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    model, tokens = transformers.BertModel(config), torch.randint(32, (2, 20))
    seen = (torch.arange(20) < torch.tensor([[20], [5]])).long()
    return model, lambda to: model(to(tokens), attention_mask=to(seen))[0], 1


MODELS = {
    "Chroma": lambda: chroma(torch.bfloat16),
    "Chroma, boolean": lambda: chroma(torch.bool),
    "HunyuanVideo": hunyuan_video,
    "Z-Image": z_image,
    "BERT": padded_batch,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_every_attention_call_of_a_model_with_masks_is_taken(name, device):
    def to(dtype):
        return lambda t: t.to(device, dtype) if t.is_floating_point() else t.to(device)

    torch.manual_seed(0)
    model, run, calls = MODELS[name]()
    for layer in model.modules():  # Default weights attend evenly, which would hide a wrong mask.
        if isinstance(layer, torch.nn.Linear):
            torch.nn.init.normal_(layer.weight, std=layer.in_features**-0.5)
    model.eval().requires_grad_(False).bfloat16()
    torch.nn.Module.to(model, device, torch.float32)
    exact = run(to(torch.float32))
    model.bfloat16()
    rounding = error(run(to(torch.bfloat16)), exact)

    with enabling("chunking") as boost:
        assert error(run(to(torch.bfloat16)), exact) < 1.5 * rounding
    assert (boost.calls("chunking"), boost.warnings) == (calls, [])
    with enabling(KERNEL) as boost:
        for each in (run, compiled(run, backend="eager", fullgraph=False)):
            assert error(each(to(torch.bfloat16)), exact) < 1.5 * rounding
    assert (boost.calls(KERNEL), boost.warnings) == (2 * calls, [])
