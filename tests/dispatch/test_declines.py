"""The debug log gives the cause that really decided a call."""

import logging

import pytest
import torch

from tests.rig.boost import boosted


def causes(boost, patch):
    lines = [line for line in boost.said(logging.DEBUG) if line.startswith(f"{patch} declined")]
    return " | ".join(lines)


@pytest.mark.parametrize(
    ("card", "tokens", "variables", "patch", "cause"),
    [
        ("gfx1100", 60, {}, "attention-kernel", "too small"),
        ("gfx1100", 600, {}, "attention-kernel", "it was measured here"),
        ("gfx1100", 600, {"disable": "trial"}, "attention-kernel", "trials are disabled"),
        ("gfx942", 600, {}, "attention-kernel", "gfx942 gets trials only under"),
        ("gfx1151", 600, {"disable": "trial"}, "chunking", "8192"),
        ("gfx1100", 600, {"enable": "attention-kernel"}, "chunking", "attention-kernel takes it"),
        ("gfx1100", 600, {}, "attention-fallback", "not expected to fail"),
    ],
)
def test_a_declined_call(scripted, card, tokens, variables, patch, cause):
    scripted.machine.cards = [card]
    with boosted(log="debug", **variables) as boost:
        scripted.call(tokens=tokens)
        scripted.call(tokens=tokens)
    assert cause in causes(boost, patch)
    assert "no shipped rule" not in causes(boost, patch)


def test_a_patch_that_wins_its_trial_is_not_said_to_have_declined(scripted):
    scripted.seconds["kernel"] = 1e-3
    with boosted(log="debug") as boost:
        scripted.call()
        scripted.call()
    assert (boost.calls("attention-kernel"), causes(boost, "attention-kernel")) == (2, "")


def test_compiled_code(scripted):
    from diffusers.models.attention_dispatch import dispatch_attention_fn

    torch.compiler.reset()
    with boosted(log="debug") as boost:
        torch.compile(dispatch_attention_fn, backend="aot_eager", fullgraph=True)(
            *scripted.inputs()
        )
    assert "nothing beat the stock call" in causes(boost, "attention-kernel")
