"""What the workers run, through the real hosts at tiny sizes."""

import dataclasses
import json
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import transformers

from rocm_boost import cli
from rocm_boost.bench.models import catalog, comparison, flux, job, llama, program, schedule
from rocm_boost.bench.models.results import Result
from rocm_boost.hardware.devices import CPU, Device
from rocm_boost.state import process
from rocm_boost.tuning import conditions, timer

MODELS = {model.name: model for model in catalog.models(catalog.SIZES[0])}
THE_CPU = Device(CPU, "CPU")


def spoil_attention(monkeypatch):
    """It then forgets the first half of the values."""
    real = F.scaled_dot_product_attention

    def forgetful(query, key, value, **options):
        value = value.clone()
        value[..., : value.size(-2) // 2, :] = 0
        return real(query, key, value, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", forgetful)


@pytest.mark.slow
def test_a_real_decode_is_repaired_on_the_boosted_side_alone(boost_home, tmp_path, monkeypatch):
    monkeypatch.setenv("ROCM_BOOST_ARCH", "gfx1151")
    monkeypatch.setattr(comparison, "MAX_ROUNDS", 1)
    (boost_home / "results.json").write_text("not even JSON")
    shape = {"frames": 5, "height": 16, "width": 16, "channels": 4}
    model = dataclasses.replace(MODELS["wan"], shape=shape)
    result = Result.pending(model)
    run = comparison.Comparison(model, result, tmp_path, lambda _: None)
    run.run(CPU, timer.clock() + 400)
    (row,) = result.rows
    assert (row.outcome, row.reason) == ("ok", None)
    assert row.ratio == row.stock.ms / row.boosted.ms
    assert "patch-embedding" in result.patches
    assert result.variables == ["miopen"]
    assert (run._stock.last_answer["patches"], run._stock.last_answer["variables"]) == ({}, [])
    assert [(f.name, f.read_text()) for f in boost_home.iterdir()] == [
        ("results.json", "not even JSON")
    ]


@pytest.mark.parametrize("weights", ["bf16", "Q4_K"])
@torch.no_grad()
def test_flux_repeats_itself_and_shows_wrong_attention(weights, monkeypatch):
    shape = {"blocks": (1, 1), "pixels": 32, "weights": weights, "heads": 1}
    (first,), (second,) = (flux.step(THE_CPU, **shape) for _ in range(2))
    expected, tolerance = first.output(), MODELS["flux"].tolerance
    assert program.difference(second.reference(), expected) < tolerance / 2
    spoil_attention(monkeypatch)
    assert program.difference(first.output(), expected) > tolerance


def test_quantising_replaces_the_layers_that_hold_whole_blocks():
    model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.Linear(256, 8))
    flux.quantise(model, flux.Inputs("cpu", torch.bfloat16), "Q4_K")
    assert [type(layer).__name__ for layer in model] == ["Linear", "GGUFLinear"]


@torch.no_grad()
def test_the_llamas_weights_show_wrong_attention(monkeypatch):
    small = {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 256}
    config = transformers.LlamaConfig(**small, num_attention_heads=2, num_hidden_layers=4)
    model, tokens = transformers.LlamaForCausalLM(config), torch.arange(64)[None]
    llama.fill_weights(model)
    expected = model(tokens).logits[0, -3:]
    spoil_attention(monkeypatch)
    assert program.difference(model(tokens).logits[0, -3:], expected) > MODELS["vllm"].tolerance


def test_one_wrong_slice_is_not_averaged_away():
    expected = torch.ones(1000, 4)
    output = expected.clone()
    output[7] = 1.5
    assert program.difference(output, expected) == 0.5
    assert program.difference(output[1:], expected) is None
    assert program.difference(output * torch.nan, expected) is None


@pytest.mark.parametrize(("cold", "warm", "calls"), [(0.05, 0.01, 5), (3.0, 3.0, 1)])
def test_a_short_call_is_warmed_and_a_slow_one_runs_once(monkeypatch, cold, warm, calls):
    spent = []
    monkeypatch.setattr(timer, "clock", lambda: sum(spent))
    found = job.of_call(lambda: spent.append(warm if spent else cold), THE_CPU).seconds()
    assert (found, len(spent)) == ([pytest.approx(warm)], calls)


@pytest.mark.parametrize(
    ("measuring", "trial_seconds"),
    [
        pytest.param(lambda: conditions.spend(3.0), 3, id="a trial that is given up"),
        pytest.param(lambda: process.overseen.update(x=([1, 1], [9])), 0, id="a runner-up's call"),
    ],
)
def test_a_sample_is_marked_for_measuring_that_stores_nothing(measuring, trial_seconds):
    running, turns = program.Program("builtins:list"), iter([measuring, list])
    running._device, running._jobs = THE_CPU, [job.Job(None, lambda: next(turns)() or [1.0])]
    first, second = running.sample(0), running.sample(0)
    assert (first["had_trial"], second["had_trial"]) == (True, False)
    assert second["trial_seconds"] == trial_seconds


@pytest.mark.slow
def test_vllm_accepts_our_options_and_its_tokens_are_timed_apart(tmp_path, monkeypatch):
    """Its engine needs a GPU, so here a stand-in hands out tokens on an injected clock."""
    from vllm.engine.arg_utils import EngineArgs

    from rocm_boost.bench.models import vllm

    (tmp_path / "config.json").write_text(json.dumps(llama.CONFIG))
    arguments = EngineArgs(str(tmp_path), **vllm.options(16, 32000))
    assert arguments.kv_cache_memory_bytes >= arguments.max_model_len * 16 * 2 * 8 * 64 * 2

    class Engine:
        now = 0.0

        def add_request(self, _name, _prompt, sampling):
            self.wanted, self.tokens = sampling.max_tokens, []

        def has_unfinished_requests(self):
            return len(self.tokens) < self.wanted

        def step(self):
            self.now += 0.02 if self.tokens else 0.5
            self.tokens.append(0)
            return [SimpleNamespace(outputs=[SimpleNamespace(token_ids=self.tokens)])]

    engine = Engine()
    monkeypatch.setattr(timer, "clock", lambda: engine.now)
    prompt = vllm.Prompt(SimpleNamespace(llm_engine=engine), 16, THE_CPU)
    assert prompt.seconds() == pytest.approx((0.5, 0.02))
    assert engine.wanted in (49, 50)


@pytest.mark.gpu
@pytest.mark.slow
def test_the_real_command_compares_a_flux_step(capfd, monkeypatch):
    monkeypatch.setenv("ROCM_BOOST_ENABLE", "rope")
    monkeypatch.setenv("ROCM_BOOST_ARCH", "gfx1030")  # It gets no trials, which would take long.
    assert schedule.find_card().free_bytes > 0
    assert cli.main(["bench", "--models", "flux", "--json"]) == 0
    (model,) = json.loads(capfd.readouterr().out)["models"]
    (row,) = model["rows"]
    assert (row["outcome"], "rope" in model["patches"]) == ("ok", True)
    assert row["stock"]["peak_mib"] > 1024
