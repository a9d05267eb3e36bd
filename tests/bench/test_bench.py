"""`bench`: on the CPU as it is, and its timing path on a stand-in GPU with an injected clock."""

import functools
import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock
from xml.etree import ElementTree

import diffusers.models.attention_dispatch  # noqa: F401 - Before the stand-in GPU appears.
import pytest
import torch

from rocm_boost import cli, registry
from rocm_boost.bench import comparison, progress, stopwatch, verdict, workloads
from rocm_boost.bench.document import build as build_document
from rocm_boost.bench.workloads import Job
from rocm_boost.bench.workloads import diffusers as builders
from rocm_boost.cli import bench
from rocm_boost.dispatch.patch import Example
from rocm_boost.hardware.devices import CPU, Device
from rocm_boost.ops import chunked
from rocm_boost.patches import PATCHES
from rocm_boost.state import process
from rocm_boost.tuning import timer
from tests import rig
from tests.rig.boost import no_limits
from tests.rig.stand_in_gpu import stand_in_gpu, with_examples

DOCS = rig.ROOT / "docs" / "commands.md"
SHAPE = {"tokens": 40, "heads": 2, "head_dim": 16}
SMALL_CHUNKS = f"chunking.rows=16,{no_limits('chunking')}"
script = SimpleNamespace()


def scripted(inputs, **shape):
    """Diffusers' dispatcher, with a cost on the injected clock and the faults that a test asks."""
    job = builders.attention(inputs, **shape)

    def run():
        way = "boosted" if "chunking" in process.settings.enabled else "stock"
        if not torch.backends.cuda.flash_sdp_enabled():
            way = "math"
        elif not torch.backends.cuda.math_sdp_enabled():
            way = "flash"
        script.order.append(way)
        script.now += script.seconds[way]
        return script.after(way, job.run())

    def reference():
        script.references += 1
        return job.reference()

    print("a host's chatter")
    os.write(1, b"a compiler's chatter\n")
    return Job(run, reference)


def fail_in(failing_way, error):
    def after(way, output):
        if way == failing_way:
            raise error
        return output

    return after


@pytest.fixture
def command(capfd):
    def run(*words, code=0):
        capfd.readouterr()
        returned = cli.main(["bench", *words])
        out, run.stderr = capfd.readouterr()
        assert returned == code, out + run.stderr
        return json.loads(out) if "--json" in words else out

    with mock.patch.dict(os.environ):
        yield run


@pytest.fixture
def two_examples(monkeypatch):
    vars(script).update(now=0.0, order=[], references=0, after=lambda way, output: output)
    script.seconds = {"stock": 0.012, "boosted": 0.008, "flash": 0.01, "math": 0.03}
    examples = [Example(title, f"{__name__}:scripted", SHAPE) for title in ("first", "second")]
    monkeypatch.setattr(bench, "PATCHES", [with_examples("chunking", *examples)])
    monkeypatch.setattr(timer, "clock", lambda: script.now)
    monkeypatch.setattr(stopwatch, "float64_slowdown", lambda _: 10)
    monkeypatch.setenv("ROCM_BOOST_SET", SMALL_CHUNKS)


@pytest.fixture
def gpu(two_examples):
    with stand_in_gpu("gfx1036", "gfx1201") as machine:
        yield machine


def first(document):
    return document["results"][0]


@pytest.mark.skipif(rig.has_gpu(), reason="needs a machine without a GPU")
@pytest.mark.slow
def test_every_example_runs_on_a_cpu_through_its_host():
    unset = dict.fromkeys(("TRITON_INTERPRET", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"))
    env = {**unset, "VLLM_LOGGING_STREAM": None, "VLLM_LOGGING_LEVEL": "DEBUG"}
    done = rig.run(["-m", "rocm_boost", "bench", "--json"], env=env)
    document = json.loads(done.stdout)
    results = document["results"]
    assert len(results) == sum(len(patch.examples) for patch in PATCHES)
    assert {entry["outcome"] for entry in results} == {"ok", "upstream"}, results
    ran = [entry for entry in results if entry["outcome"] == "ok"]
    assert {entry["patch"] for entry in ran} == {p.name for p in PATCHES if p.examples}
    assert all(0 < entry["boosted"]["error"] < 0.02 for entry in ran)
    assert {(e["ratio"], e["stock"]["ms"], e["boosted"]["ms"]) for e in results} == {(None,) * 3}
    assert document["device"]["kind"] == "cpu"
    assert len(done.stderr.splitlines()) == 1, "neither progress nor the hosts' logs fill a pipe"
    assert len(verdict.render(document).splitlines()) <= 6


@pytest.mark.skipif(rig.has_gpu(), reason="needs a machine without a GPU")
def test_a_cpu_gets_a_short_verdict(command, two_examples, monkeypatch):
    right, untimed, next_step = command().splitlines()
    assert "2 of 2" in right
    assert "Nothing was timed" in untimed
    assert "bench --models" in next_step
    assert "compiler's chatter" not in command.stderr

    script.after = lambda way, output: output * 2 if way == "boosted" else output
    right, cause, _, next_step = command(code=1).splitlines()
    assert "0 of 2" in right
    assert "2 wrong (chunking): the boosted output is not" in cause
    assert "report" in next_step

    monkeypatch.setenv("ROCM_BOOST_LOG", "info")
    command(code=1)
    assert "compiler's chatter" in command.stderr


def test_a_host_may_print_while_a_windows_console_is_silenced(capfd, monkeypatch):
    class Console:
        """On Windows it refuses to write once its descriptor leads anywhere else."""

        def write(self, _text):
            if os.path.sameopenfile(2, nowhere.fileno()):
                raise OSError("[WinError 6] The handle is invalid")

        def flush(self):
            pass

    with open(os.devnull, "wb") as nowhere, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", Console())
        patch.setattr(sys, "stderr", sys.stdout)
        with progress.on_one_line():
            kept = sys.stderr  # As a host's log handler does.
            print("a host's chatter \udcff")
            print("a host's chatter", end="", file=kept)
    print("a later warning", file=kept)
    assert capfd.readouterr() == ("", "a later warning\n")


def test_a_verdict_gives_every_fault_but_few_other_causes():
    def entries(outcome):
        return [{"patch": "gemm", "outcome": outcome, "reason": f"cause {n}"} for n in range(9)]

    page = verdict.render({"results": entries("skipped") + entries("failed")})
    assert (page.count("1 failed"), page.count("1 skipped")) == (9, 4)
    assert "--json gives: 5" in page


def test_times_ratio_memory_and_sdpa_backends(command, gpu):
    document = command("--json")
    entry = first(document)
    assert (entry["outcome"], entry["default"], entry["ratio"]) == ("ok", "on", 1.5)
    assert (entry["stock"]["ms"], entry["boosted"]["ms"]) == (12, 8)
    assert entry["sdpa_ms"] == {"flash": 10, "math": 30}
    assert entry["boosted"]["peak_mib"] == 3
    assert 0 < entry["boosted"]["error"] < 0.02
    assert document["device"]["arch"] == "gfx1201"
    assert set(gpu.synchronized) == {1}
    assert "chatter" in command.stderr
    assert "[2/2] chunking: second" in command.stderr
    switches = sum(a != b for a, b in zip(script.order, script.order[1:], strict=False))
    assert switches > 2 * 6 * stopwatch.MAX_LAPS


def test_every_json_key_is_documented(command, gpu):
    document = command("--json")
    entry, text = first(document), DOCS.read_text(encoding="utf-8")
    keys = {*document, *document["device"], *document["versions"], *entry, *entry["stock"]}
    keys -= set(registry.LIBRARIES)  # `test_docs.py` finds these in the table of hosts.
    assert [key for key in keys if f"`{key}`" not in text] == []


def test_the_chart_draws_what_bench_prints(command, two_examples, tmp_path):
    files = [tmp_path / "amd.json", tmp_path / "other.json"]
    with stand_in_gpu("gfx1201"):
        files[0].write_text(json.dumps(command("--json")), encoding="utf-16")
    script.seconds["boosted"] = 0.024
    with stand_in_gpu("A & B", hip=None):
        files[1].write_text(json.dumps(command("--json")))
    rig.run(rig.ROOT / "benchmarks" / "chart.py", args=[*files, "--output", tmp_path / "c.svg"])
    picture = ElementTree.parse(tmp_path / "c.svg").getroot()
    expected = {"Stand-in gfx1201 (gfx1201)", "Stand-in A & B (not an AMD GPU)", "1.50x", "0.50x"}
    assert expected <= set(picture.itertext())
    _, gain, _, loss, _ = picture.findall("{*}rect")
    assert float(loss.get("x")) + float(loss.get("width")) == pytest.approx(
        float(gain.get("x")), abs=0.2
    )


def test_the_table_fits_a_terminal_and_shows_a_loss(command, gpu):
    script.seconds["boosted"] = 0.024
    page = command()
    assert max(map(len, page.splitlines())) < 80
    assert "0.50x" in page
    assert "SDPA, flash" in page
    assert "AMD figures" not in page


def test_another_vendors_figures_are_not_called_amds(command, two_examples):
    with stand_in_gpu("NVIDIA H100", hip=None):
        assert "not AMD figures" in command()
        document = command("--json")
    assert document["device"]["kind"] == "other"
    assert (first(document)["ratio"], first(document)["default"]) == (1.5, "off")


def test_the_default_follows_the_card(command, two_examples):
    with stand_in_gpu("gfx1100"):
        assert first(command("--json"))["default"] == "trial"
    assert not list(Path(os.environ["ROCM_BOOST_HOME"]).iterdir())


def test_a_math_kernel_that_would_not_fit_is_not_timed(command, gpu):
    gpu.free_bytes = 1000
    assert list(first(command("--json"))["sdpa_ms"]) == ["flash"]


def test_a_slow_reference_is_computed_only_to_settle_a_disagreement(command, gpu, monkeypatch):
    monkeypatch.setattr(comparison, "REFERENCE_SECONDS", 0.01)
    entry = first(command("--json"))
    assert (entry["outcome"], entry["boosted"]["error"], script.references) == ("ok", None, 0)
    script.after = lambda way, output: output * torch.nan if way == "stock" else output
    entry = first(command("--json"))
    assert (entry["outcome"], entry["stock"]["error"], entry["difference"]) == ("ok", None, None)
    assert "stock output is wrong" in entry["reason"]


@pytest.mark.parametrize("factor", [1.1, torch.nan])
def test_wrong_output_gets_no_ratio_and_a_failing_exit(command, gpu, factor):
    script.after = lambda way, output: output * factor if way == "boosted" else output
    entry = first(command("--json", code=1))
    assert (entry["outcome"], entry["ratio"]) == ("wrong", None)


def test_output_that_is_as_wrong_as_stocks_is_wrong(command, gpu):
    script.after = lambda way, output: output * 2
    assert first(command("--json", code=1))["outcome"] == "wrong"


def test_a_kernel_that_writes_nothing_does_not_inherit_the_stock_output(command, gpu):
    buffer = torch.empty(1, *SHAPE.values(), dtype=torch.bfloat16)
    script.after = lambda way, output: buffer if way == "boosted" else buffer.copy_(output)
    assert first(command("--json", code=1))["outcome"] == "wrong"


def test_a_declined_call_gets_its_cause_and_no_ratio(command, gpu, monkeypatch):
    monkeypatch.setenv("ROCM_BOOST_SET", "chunking.min_tokens=9999,chunking.rwos=1")
    results = command("--json")["results"]
    assert [(e["outcome"], e["ratio"]) for e in results] == [("declined", None)] * 2
    assert all("min_tokens=9999" in entry["reason"] for entry in results)
    assert command.stderr.count("chunking.rwos") == 1
    assert "declined" not in command.stderr


@pytest.mark.parametrize("good_calls", [0, 5])
def test_a_patch_that_fails_at_any_point_gets_no_ratio(command, gpu, monkeypatch, good_calls):
    real = chunked.chunked_attention

    def flaky(*args, **kwargs):
        if process.calls("chunking") >= good_calls:
            raise RuntimeError(f"cannot open {Path.home()}/my models/x.so or /srv/alice/y.so")
        return real(*args, **kwargs)

    monkeypatch.setattr(chunked, "chunked_attention", flaky)
    monkeypatch.setenv("HOME", "/home/Alice Smith")
    entry = first(command("--json", code=1))
    assert (entry["outcome"], entry["ratio"], entry["boosted"]["ms"]) == ("failed", None, None)
    assert "y.so" in entry["reason"]
    assert "lice" not in entry["reason"]


@pytest.mark.parametrize(
    ("reason", "published"),
    [
        (repr(r"C:\Users\Alice Smith\AppData\x.dll"), "'x.dll'"),
        ("no c:/users/alice smith/.triton/x.dll", "no x.dll"),
        ("cannot make /tmp/torchinductor_asmith", "cannot make torchinductor_<user>"),
        ("Unable to find address for: study-pc", "Unable to find address for: <host>"),
        ("blacksmith and asmithy stay", "blacksmith and asmithy stay"),
    ],
)
def test_a_reason_names_no_user_and_no_host(monkeypatch, reason, published):
    monkeypatch.setenv("HOME", r"C:\Users\Alice Smith")
    monkeypatch.setenv("LOGNAME", "asmith")
    monkeypatch.setattr("platform.node", lambda: "Study-PC")
    assert build_document(Device(CPU, "CPU"), "", reason=reason)["reason"] == published


def test_a_user_named_after_a_host_leaves_its_reasons_readable(monkeypatch):
    monkeypatch.setenv("LOGNAME", "vllm")
    monkeypatch.setattr("platform.node", lambda: "a")
    reason = "a model needs vLLM"
    assert build_document(Device(CPU, "CPU"), "", reason=reason)["reason"] == reason


def test_out_of_memory_skips_the_example_and_not_the_run(command, gpu):
    script.after = fail_in("boosted", torch.OutOfMemoryError("HIP out of memory"))
    results = command("--json")["results"]
    assert [(e["outcome"], e["reason"]) for e in results] == [("skipped", "out of memory")] * 2


def test_a_boosted_call_that_fits_where_stock_does_not_is_shown(command, gpu):
    script.after = fail_in("stock", torch.OutOfMemoryError("HIP out of memory"))
    entry = first(command("--json"))
    assert (entry["outcome"], entry["ratio"], entry["boosted"]["ms"]) == ("ok", None, 8)
    assert "boosted one fits" in command()


def test_an_interrupt_keeps_the_rows_so_far(command, gpu):
    def after(way, output):
        if script.references:
            raise KeyboardInterrupt
        return output

    script.after = after
    assert [entry["example"] for entry in command("--json", code=130)["results"]] == ["first"]


def test_a_missing_host_is_skipped_with_the_reason(command, gpu, monkeypatch):
    missing = functools.partial(workloads.require, "absent_host")
    monkeypatch.setattr(builders, "require", lambda *_: missing())
    assert "skipped: absent_host is not installed" in command()


def test_patches_that_are_disabled_or_have_no_workload_say_so(command, monkeypatch):
    monkeypatch.setenv("ROCM_BOOST_DISABLE", "kv-layout")
    reasons = [entry["reason"] for entry in command("KV_layout", "miopen", "--json")["results"]]
    assert "ROCM_BOOST_DISABLE" in reasons[0]
    assert "no workload" in reasons[1]


def test_an_unknown_patch_names_the_nearest(command):
    assert command("chunkign", code=2) == ""
    assert "nearest: chunking" in command.stderr


def test_without_torch_it_says_so(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert command(code=1) == ""
    assert "torch is not installed" in command.stderr


def test_samples_are_warm_and_outlast_a_short_call(gpu):
    device = SimpleNamespace(index=0, is_gpu=True)
    cold = [True]

    def switch():
        cold[0] = True
        return torch.no_grad()

    def call():
        script.order.append(None)
        script.now += 1e-2 if cold[0] else 1e-4
        cold[0] = False

    (time,) = stopwatch.interleave(call, {"only": switch}, device).values()
    assert time == pytest.approx((0.1, 0), abs=1e-6)
    assert len(script.order) * 1e-4 >= 2 * stopwatch.MAX_LAPS * stopwatch.SAMPLE_SECONDS
