"""`sglang-attention`, through SGLang's own resolution of its arguments."""

import dataclasses
import json
import os
import runpy
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest

import rocm_boost
from rocm_boost.hardware import cards
from rocm_boost.state import process
from tests.hosts.sglang import radeon
from tests.rig.boost import boosted
from tests.rig.installation import advice, patch
from tests.rig.launches import since

NAME = "sglang-attention"
MODELS = {
    "llama": {"architectures": ["LlamaForCausalLM"], "max_position_embeddings": 32768},
    "gpt_oss": {"architectures": ["GptOssForCausalLM"]},
    "llama4": {"architectures": ["Llama4ForConditionalGeneration"]},
    "gemma3_text": {"architectures": ["Gemma3ForCausalLM"]},
    "deepseek_v3": {"architectures": ["DeepseekV3ForCausalLM"]},
}
if since("sglang", "1.0"):
    MODELS["lfm2"] = {"architectures": ["Lfm3ForCausalLM"]}
FOLDER = Path(tempfile.mkdtemp())


def resolve(model="llama", **flags):
    """Every setting that the launcher would hand to its workers."""
    from sglang.srt import server_args

    folder = FOLDER / model
    folder.mkdir(exist_ok=True)
    config = {"model_type": model, "torch_dtype": "bfloat16", **MODELS[model]}
    (folder / "config.json").write_text(json.dumps(config))
    rocminfo = FOLDER / "rocminfo"
    rocminfo.write_text(f"#!/bin/sh\nprintf 'gfx\\nPool 1\\nSize: {radeon.MEMORY_MIB * 1024}\\n'")
    rocminfo.chmod(0o755)
    with mock.patch.dict(os.environ, PATH=f"{FOLDER}{os.pathsep}{os.environ['PATH']}"):
        arguments = server_args.ServerArgs(model_path=str(folder), random_seed=0, **flags)
        if not hasattr(arguments, "resolve_once"):
            return dataclasses.asdict(arguments)
        arguments.resolve_once()
    from sglang.srt.arg_groups.model_override_base import resolved_view

    return {name: getattr(resolved_view(arguments), name) for name in arguments._raw_input}


def backends(settings):
    """Those of prefill and decode."""
    return tuple(
        settings[f"{phase}_attention_backend"] or settings["attention_backend"]
        for phase in ("prefill", "decode")
    )


def stock(model="llama", **flags):
    with boosted(disable=NAME):
        return resolve(model, **flags)


WITH_ONLY_THE_HOOK = resolve()


def test_it_needs_only_the_hook():
    assert backends(WITH_ONLY_THE_HOOK) == ("triton", "triton")


@pytest.mark.parametrize("model", MODELS)
def test_every_setting_is_as_if_the_user_had_asked_for_triton(model):
    assert backends(stock(model)) == ("aiter", "aiter")
    with boosted() as boost:
        settings = resolve(model)
        found = patch(rocm_boost.status(), NAME)
    assert settings == stock(model, attention_backend="triton")
    assert (found["state"], found["calls"] > 0, boost.warnings) == ("on", True, [])


@pytest.mark.parametrize("model", ["llama", "llama4"])
@pytest.mark.parametrize(
    "flags",
    [
        {"attention_backend": "aiter"},
        {"attention_backend": "triton"},
        {"decode_attention_backend": "aiter"},
        {"prefill_attention_backend": "aiter", "decode_attention_backend": "triton"},
        {"speculative_draft_attention_backend": "aiter"},
    ],
    ids=str,
)
def test_the_users_choice_stands(model, flags):
    expected = stock(model, **flags)
    with boosted(enable=NAME):
        assert resolve(model, **flags) == expected
        assert process.calls(NAME) == 0


def test_a_phase_that_the_user_left_open_gets_triton():
    flags = {"prefill_attention_backend": "torch_native"}
    assert backends(stock(**flags)) == ("torch_native", "aiter")
    with boosted():
        assert backends(resolve(**flags)) == ("torch_native", "triton")


@pytest.mark.parametrize(
    "flags",
    [
        {"speculative_algorithm": "EAGLE", "speculative_draft_model_path": str(FOLDER / "llama")},
        {"enable_deterministic_inference": True},
    ],
    ids=["draft", "deterministic"],
)
def test_other_modes(flags):
    with boosted():
        settings = resolve(**flags)
    assert settings == stock(attention_backend="triton", **flags)
    assert settings["speculative_draft_attention_backend"] in (None, "triton")


@pytest.mark.parametrize(
    ("archs", "first", "variables", "backend"),
    [
        ("gfx1030", 0, {}, "triton"),
        ("gfx1201", 0, {}, "triton"),
        ("gfx942", 0, {}, "aiter"),
        ("gfx1250", 0, {}, "aiter"),
        ("gfx942 gfx1036", 0, {}, "aiter"),
        ("gfx942 gfx1100", 1, {}, "triton"),
        ("gfx1100 gfx942", 1, {}, "aiter"),
        ("gfx942", 0, {"enable": NAME}, "triton"),
        ("gfx942", 0, {"enable": "all"}, "aiter"),
        ("gfx942", 0, {"arch": "gfx1100"}, "triton"),
        ("gfx1100", 0, {"disable": "sglang.default-attention"}, "aiter"),
        ("gfx1100", 0, {"disable": "all", "enable": NAME}, "aiter"),
    ],
    ids=str,
)
def test_it_goes_by_the_servers_card(archs, first, variables, backend, monkeypatch):
    monkeypatch.setattr(radeon, "CARDS", archs.split())
    with boosted(**variables):
        for model in ("llama", "gpt_oss"):
            assert backends(resolve(model, base_gpu_id=first)) == (backend, backend)


def test_a_failure_of_ours_gives_one_warning_and_the_stock_settings(monkeypatch):
    expected = stock()
    monkeypatch.setattr(cards, "at", mock.Mock(side_effect=RuntimeError("injected")))
    with boosted() as boost:
        assert [resolve(), resolve()] == [expected] * 2
        assert patch(rocm_boost.status(), NAME)["state"] == "failed"
    (warning,) = boost.warnings
    assert "injected" in warning


def test_the_server_does_need_aiter_installed_as_status_says():
    loaded = sys.modules["sglang.srt.layers.quantization.quark_int4fp8_moe"]
    with mock.patch.dict(sys.modules, {"aiter.ops.shuffle": None}), pytest.raises(ImportError):
        runpy.run_path(loaded.__file__)
    with boosted():
        assert advice(rocm_boost.status(), "sglang-needs-aiter")
