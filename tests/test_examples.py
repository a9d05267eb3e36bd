"""`make demo`, but for its downloads."""

import importlib.util
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest
import torch

import rocm_boost
from tests import rig
from tests.rig.boost import boosted
from tests.rig.rocm_torch import rocm_torch

EXAMPLES = rig.ROOT / "examples"


def load(name):
    spec = importlib.util.spec_from_file_location(name, EXAMPLES / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


demo, prepare = load("demo"), load("prepare")


def saved(patched, value=1.0, seconds=1.0):
    return demo.Run(patched, {"output": torch.full((4,), value), "seconds": seconds})


@pytest.mark.skipif(torch.version.hip is not None, reason="on ROCm it does not simulate")
@pytest.mark.slow
def test_the_demo_simulates_a_card_and_claims_no_speed():
    assert "rocm_boost" not in demo.SCRIPT.read_text()
    out = rig.run(EXAMPLES / "demo.py", env={"ROCM_BOOST_DISABLE": "all"}).stdout
    without, _, with_patch = out.partition("\nWith:")
    assert "simulates a gfx1151" in without
    assert "took effect" not in without
    assert "chunking (rows=512) took effect" in with_patch
    assert "outputs agree" in with_patch
    assert "A step takes" not in out


@pytest.mark.parametrize(("card", "is_forced"), [("gfx1201", False), ("gfx1100", True)])
def test_a_card_without_a_rule_is_told_so(card, is_forced):
    with rocm_torch(card), boosted():
        plan = demo.plan_for(rocm_boost.status())
    assert card in plan.introduction
    assert ("No shipped rule" in plan.introduction) is is_forced
    assert plan.variables == ({"ROCM_BOOST_ENABLE": "chunking"} if is_forced else {})


@pytest.mark.parametrize(
    ("stock", "patched", "code", "words"),
    [
        (saved(False), saved(True, seconds=2.0), 0, "0.50x"),
        (saved(False), saved(True, value=1.1), 1, "DIFFER"),
        (saved(False), saved(True, value=torch.nan), 1, "DIFFER"),
        (saved(False), saved(False), 1, "did not run"),
        (saved(True), saved(True), 1, "did not run"),
        (demo.Run(False, None), saved(True), 0, "nothing to compare"),
        (demo.Run(False, None), demo.Run(False, None), 1, "too little free memory"),
    ],
)
def test_the_conclusion(stock, patched, code, words, capsys):
    assert demo.conclude(demo.Plan("", {}), stock, patched) == code
    assert words in capsys.readouterr().out


@pytest.mark.slow
def test_a_rocm_torch_in_the_active_environment_is_borrowed_and_never_installed(tmp_path):
    active, target = tmp_path / "my env", tmp_path / "demo"
    venv.create(active, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": active}))
    (packages / "torch.py").write_text("__version__ = '2.11+rocm'\nclass version: hip = '7'")
    program = f"""if True:
        import runpy, subprocess, sys, venv
        create = venv.create
        venv.create = lambda folder, **options: create(folder, **options | dict(with_pip=False))
        subprocess.call = lambda command: print(*command)
        sys.argv[1:] = [{str(target)!r}]
        for _ in range(2):
            runpy.run_path({prepare.__file__!r}, run_name="__main__")
    """
    out = subprocess.check_output([active / "bin/python", "-c", program])
    (install,) = (line for line in out.decode().splitlines() if "pip install" in line)
    assert install.startswith(str(target))
    assert "torch" not in install.replace(str(tmp_path), "")
    found = prepare.ask(target / "bin/python", "import torch; print(torch.__file__)")
    assert found == str(packages / "torch.py")
