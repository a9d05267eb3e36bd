"""`bench --models` from its command line to its screen, with scripted programs in real workers."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from rocm_boost import cli, installed, registry
from rocm_boost.bench.models import catalog, comparison, environment, schedule, screen
from rocm_boost.hardware.devices import CPU, Device
from tests import rig
from tests.bench.models.stage import events, staged, survivors, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="looks for processes in /proc")


@pytest.fixture
def diary(tmp_path):
    return tmp_path / "diary"


@pytest.fixture
def command(capfd, diary):
    def run(*names, code=0, seconds=60, **scripts):
        capfd.readouterr()
        with staged(diary, scripts, seconds):
            returned = cli.main(["bench", "--models", *names, "--json"])
        out, run.stderr = capfd.readouterr()
        assert returned == code, out + run.stderr
        wait_until(lambda: not survivors(diary), 5)
        return json.loads(out)

    return run


def rows_of(document):
    return [row for model in document["models"] for row in model["rows"]]


def turns(diary, method):
    return [event["side"] for event in events(diary) if event["event"] == method]


def fits(page):
    return len(page.splitlines()) < 24 and max(map(len, page.splitlines())) < 80


def keys_in(value):
    if isinstance(value, list):
        return {key for item in value for key in keys_in(item)}
    if not isinstance(value, dict):
        return set()
    return {*value, *keys_in([item for key, item in value.items() if key != "patches"])}


def test_every_model_gets_its_figures_on_one_screen_and_in_documented_json(command):
    document = command(flux={"boosted": {"output": 1.01, "first": 6.0}})
    assert [(row["outcome"], row["ratio"]) for row in rows_of(document)] == [("ok", 3)] * 7
    flux, *_, engine = document["models"]
    assert flux["rows"][0]["stock"] == {"ms": 30, "spread": 0, "samples": 8, "peak_mib": 2048}
    assert [row["boosted"]["ms"] for row in engine["rows"]] == [10, 5, 10, 5]
    assert engine["first_run_seconds"] == {"stock": 4, "boosted": 4}
    assert "[4/4] vLLM: timing (2 of 2)" in command.stderr
    assert "chatter" not in command.stderr

    page = screen.render(document)
    lines = [" ".join(line.split()) for line in page.splitlines()]
    assert fits(page)
    assert "FLUX bf16 step, 1024x1024 30.0 ms 10.0 ms 3.00x 2.0 -> 1.0 1.0%" in lines
    assert "FLUX bf16 3.0 s 8.0 s 4.0 s rope, conv3d" in lines
    assert "miopen" in lines[-1]
    assert "not AMD figures" in page  # This torch is not a ROCm build.
    document["device"]["kind"] = "amd"
    assert "AMD figures" not in screen.render(document)

    manual = (rig.ROOT / "docs" / "commands.md").read_text(encoding="utf-8")
    keys = keys_in(document) - set(registry.LIBRARIES)
    assert [key for key in keys if f"`{key}`" not in manual] == []


def test_the_sides_take_turns_and_a_sample_with_a_trial_is_left_out(command, diary):
    boosted = {"seconds": [0.5, 9.0, 0.01], "had_trial": [False, True, False]}
    (row,) = rows_of(command("wan", wan={"boosted": boosted}))
    assert (row["boosted"]["samples"], row["boosted"]["spread"], row["ratio"]) == (7, 0, 3)
    assert turns(diary, "sample")[1:] == ["stock", "boosted", "boosted", "stock"] * 4


def test_a_slow_card_gets_fewer_samples(command, monkeypatch):
    monkeypatch.setattr(comparison, "ROUNDS_SECONDS", 0.1)
    (row,) = rows_of(command("wan", wan={"stock": {"sample": 0.2}}))
    assert (row["stock"]["samples"], row["ratio"]) == (comparison.MIN_ROUNDS, 3)


@pytest.mark.parametrize(
    ("stock", "reason"),
    [
        ({"run": "no memory"}, "stock ran out of memory"),
        ({"run": "crash"}, "stock crashed (Killed): Memory access fault by GPU node-1"),
        ({"sample": [None, "crash"]}, "stock crashed"),
        ({"load": "hang"}, "stock did not start in "),
        ({"run": "hang"}, "stock did not finish in "),
        ({"sample": "hang"}, "stock did not finish a timed run in "),
        ({"output": "nan"}, "the stock output is not finite"),
    ],
)
def test_stocks_trouble_leaves_the_boosted_time_and_no_ratio(command, stock, reason):
    document = command("wan", seconds=6 if "hang" in stock.values() else 60, wan={"stock": stock})
    (row,) = rows_of(document)
    assert (row["outcome"], row["ratio"], row["boosted"]["ms"]) == ("incomplete", None, 10)
    assert row["reason"].startswith(reason)
    assert reason in screen.render(document)


def test_a_model_that_hangs_leaves_the_next_one_its_share(command):
    document = command("flux", "wan", seconds=14, flux={"stock": {"run": "hang"}})
    assert [row["outcome"] for row in rows_of(document)] == ["incomplete", "ok"]
    assert "--models flux`" in screen.render(document)


def test_a_late_round_that_is_cut_off_takes_nothing_from_the_earlier_ones(command):
    (row,) = rows_of(command("wan", seconds=6, wan={"stock": {"sample": [None, "hang"]}}))
    assert (row["outcome"], row["ratio"], row["stock"]["spread"]) == ("ok", 3, None)


@pytest.mark.parametrize(
    ("script", "outcome", "reason"),
    [
        ({"boosted": {"output": 1.5}}, "wrong", "differ by 50%"),
        ({"boosted": {"output": [1, 1.5]}}, "wrong", "differ by 50%"),
        ({"boosted": {"output": 1.5}, "stock": {"reference": 1}}, "wrong", "differ by 50%"),
        ({"boosted": {"output": "nan"}, "stock": {"run": "no memory"}}, "wrong", "not finite"),
        ({"boosted": {"sample": [None, None, "crash"]}}, "failed", "boosted crashed"),
        ({"boosted": {"failure": "rope failed: no"}}, "failed", "rope failed"),
    ],
)
def test_our_faults_get_no_ratio_and_a_failing_exit(command, script, outcome, reason):
    document = command("wan", code=1, wan=script)
    (row,) = rows_of(document)
    assert (row["outcome"], row["ratio"], row["boosted"]["ms"]) == (outcome, None, None)
    assert reason in row["reason"]
    assert "Please report" in screen.render(document)


@pytest.mark.parametrize("output", [5, "nan"])
def test_a_repair_is_not_called_wrong(command, output):
    (row,) = rows_of(command("wan", wan={"stock": {"output": output, "reference": 1}}))
    assert (row["outcome"], row["ratio"]) == ("ok", 3)
    assert "stock's fused attention is wrong" in row["reason"]


@pytest.mark.parametrize(
    ("stock", "cause"),
    [
        ({"output": 5, "run_reference": "no memory"}, "stock ran out of memory"),
        ({"output": "nan", "reference": "nan"}, "the stock output is not finite"),
        ({"output": 5, "reference": "nan"}, "math attention gave no answer"),
    ],
)
def test_a_repair_is_not_called_wrong_for_want_of_a_reference(command, stock, cause):
    document = command("flux", "wan", wan={"stock": stock})
    _, row = rows_of(document)
    assert (row["outcome"], row["ratio"]) == ("incomplete", None)
    assert cause in row["reason"]
    assert "time ran out" not in screen.render(document).lower()


def test_an_error_on_both_sides_is_not_ours_and_names_no_folder(command, monkeypatch):
    monkeypatch.setenv("HOME", "/home/Alice Smith")
    document = command("wan", wan={"stock": {"load": "crash"}, "boosted": {"load": "raise"}})
    (row,) = rows_of(document)
    assert row["outcome"] == "incomplete"
    assert "x.so" in row["reason"]
    assert [word for word in ("lice", "/") if word in json.dumps(document)] == []


def test_the_fullest_screen_fits(command, monkeypatch):
    monkeypatch.setenv("ROCM_BOOST_DISABLE", "chunking,kv-layout,attention-kernel,unified-tile,awq")
    document = command("vllm")
    (engine,) = document["models"]
    engine["patches"] = {f"a-patch-named-{number}": 1 for number in range(12)}
    for number, row in enumerate(engine["rows"]):
        row["reason"] = f"{number // 2} \x1b[2J\n" + "long " * 90
    document["models"] = [{**engine, "rows": engine["rows"][:1]}] * 3 + [engine]
    page = screen.render(document)
    assert fits(page)
    assert "\x1b" not in page
    assert page.count("a-patch-named-0, a-patch-named-1, +10") == 4
    assert "Not the default install: ROCM_BOOST_DISABLE=" in page


def test_missing_hosts_are_skipped_and_get_no_time(command, diary, monkeypatch):
    real = installed.version
    monkeypatch.setattr(installed, "version", lambda p: None if p in ("gguf", "vllm") else real(p))
    page = screen.render(command("flux-q4", "vllm"))
    assert "FLUX Q4_K: skipped: needs the gguf package" in page
    assert "vLLM: skipped: vLLM is not installed" in page
    assert "`pip install gguf`" in page
    assert not events(diary)


def test_with_torch_alone_it_gives_a_next_step_and_no_empty_table(command, monkeypatch):
    real = installed.version
    monkeypatch.setattr(installed, "version", lambda p: real(p) if p == "torch" else None)
    page = screen.render(command())
    assert "Ratio" not in page
    assert "`pip install diffusers gguf`" in page
    assert fits(page)


def test_workers_get_the_users_switches_but_not_the_users_store(command, diary, monkeypatch):
    chosen = {"DISABLE": "rope", "ENABLE": "gguf", "ARCH": "gfx1151", "TUNING": "1"}
    for name, value in chosen.items():
        monkeypatch.setenv(f"ROCM_BOOST_{name}", value)
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")
    document = command("wan")
    seen = {e["side"]: e["variables"] for e in events(diary) if e["event"] == "variables"}
    boosted = {name: seen["boosted"].get(f"ROCM_BOOST_{name}") for name in chosen}
    assert boosted == chosen | {"TUNING": None}
    assert "ROCM_BOOST_DISABLE=rope ROCM_BOOST_ENABLE=gguf" in document["command"]
    caches = ("TRITON_CACHE_DIR", "MIOPEN_USER_DB_PATH", "AMD_COMGR_CACHE_DIR")
    for name in ("ROCM_BOOST_HOME", *caches, "TMPDIR", "TEMP", "TMP"):
        folders = {variables[name] for variables in seen.values()} - {os.environ.get(name)}
        assert len(folders) == 2, name
        assert not any(map(os.path.exists, folders))
    for variables in seen.values():
        assert (variables["HF_HUB_OFFLINE"], variables["VLLM_NO_USAGE_STATS"]) == ("1", "1")


@pytest.mark.parametrize(("listed", "expected"), [("", "1"), ("3, 2", "2")])
def test_workers_see_only_the_chosen_gpu(tmp_path, monkeypatch, listed, expected):
    monkeypatch.delenv("HIP_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    variables = environment.variables(tmp_path, is_boosted=True, gpu=1)
    assert variables["HIP_VISIBLE_DEVICES"] == variables["CUDA_VISIBLE_DEVICES"] == expected


@pytest.mark.parametrize("number", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_no_worker_outlives_the_command(diary, number):
    program = (
        "import sys; from rocm_boost import cli; from tests.bench.models.stage import staged\n"
        "with staged(sys.argv[1], {'wan': {'stock': {'run': 'hang'}}}):\n"
        "    sys.exit(cli.main(['bench', '--models', 'flux', 'wan']))"
    )
    variables = rig.environment()
    with subprocess.Popen(
        [sys.executable, "-c", program, diary], env=variables, stdout=subprocess.PIPE, text=True
    ) as parent:
        wait_until(lambda: turns(diary, "hanging"))
        assert len(survivors(diary)) == 3
        parent.send_signal(getattr(signal, number))
        page = parent.communicate(timeout=30)[0]
    wait_until(lambda: not survivors(diary), 10)
    if number != "SIGKILL":
        assert parent.returncode == 130
        assert "3.00x" in page
        assert "Wan: skipped: interrupted" in page
        assert not list(Path(variables["TMPDIR"]).iterdir())


@pytest.mark.parametrize(
    ("gib", "compute_units", "name"),
    [
        (7.2, 16, "small"),
        (11.3, 30, "medium"),
        (15.1, 32, "large"),
        (120, 20, "large"),
        (30, 8, "small"),
    ],
)
def test_the_size_follows_the_card(gib, compute_units, name):
    assert catalog.size_for(int(gib * 2**30), compute_units).name == name


def test_without_a_gpu_it_says_what_is_needed(capfd, monkeypatch):
    monkeypatch.setattr(schedule, "find_card", lambda: schedule.Card(Device(CPU, "CPU"), 0))
    assert cli.main(["bench", "--models"]) == 1
    out, err = capfd.readouterr()
    assert (out, len(err.splitlines())) == ("", 2)
    assert "needs a GPU, but torch sees none" in err


def test_a_torch_that_crashes_is_named(capfd, monkeypatch, tmp_path):
    (tmp_path / "torch.py").write_text("import os; print('no such device'); os._exit(3)")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(installed, "torch_build", lambda: installed.TorchBuild("2.13"))
    assert cli.main(["bench", "--models"]) == 1
    assert "torch crashed (exit status 3): no such device" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [(["--models", "wann"], "nearest: wan"), (["rope", "--models"], "not allowed")],
)
def test_bad_arguments_are_refused(capfd, words, message):
    assert cli.main(["bench", *words]) == 2
    assert message in capfd.readouterr().err
