"""`make demo`, but for its downloads."""

import io
import re
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import torch
from PIL import Image, ImageChops
from rich.console import Console

from examples import demo, faulty_kernel, pictures, prepare, scene, steps, toy_vae
from tests import rig

SCENE = scene.draw()
BLACK = Image.new("RGB", SCENE.size)
REPAIRED = "rocm-boost: wide-heads (rows=512) took effect at diffusers.direct"


def picture_in(png, number):
    width, height = (side * pictures.ZOOM for side in SCENE.size)
    left = pictures.MARGIN + number * (width + pictures.MARGIN)
    top = pictures.MARGIN + 3 * pictures.LINE
    return demo.read(png).crop((left, top, left + width, top + height)).reduce(pictures.ZOOM)


@pytest.mark.slow
def test_the_demo_ends_on_a_broken_and_a_repaired_picture(tmp_path):
    assert "rocm_boost" not in demo.SCRIPT.read_text() + demo.FAULT.read_text()
    home, png = tmp_path / "home", tmp_path / "demo.png"
    # With the first, the demo's own process would be recorded. The second would stop the repair.
    users = {"ROCM_BOOST_ARCH": "gfx1100", "ROCM_BOOST_DISABLE": "wide-heads"}
    env = users | {"ROCM_BOOST_HOME": home, "COLUMNS": 80}
    out = rig.run(["-m", "examples.demo"], args=[png], env=env, card=None).stdout
    assert re.findall(r"^\[(\d)/3\]", out, re.MULTILINE) == ["1", "2", "3"]
    screen = out[out.index("A SIMULATED FAULT, ON A CPU") :].replace(str(png), "").splitlines()
    assert len(screen) < 24
    assert max(map(len, screen)) <= 80
    assert screen[-1].startswith("Next")
    assert demo.error(picture_in(png, 0), SCENE) > 0.2
    assert demo.error(picture_in(png, 1), SCENE) < 0.03
    assert not home.exists()


def test_the_demo_keeps_out_of_the_users_home(monkeypatch, tmp_path):
    environ = {"ROCM_BOOST_HOME": "theirs", "ROCM_BOOST_ENABLE": "all"}
    with monkeypatch.context() as patch:
        patch.setattr(demo.os, "environ", environ)
        demo.isolate(tmp_path)
    assert Path(environ["ROCM_BOOST_HOME"]).parent == tmp_path
    assert "ROCM_BOOST_ENABLE" not in environ


@pytest.mark.parametrize(("head_dim", "is_right"), [(256, True), (512, False)])
def test_the_fault_begins_above_head_dim_256(head_dim, is_right):
    inputs = torch.randn(3, 1, 1, 8, head_dim)
    expected = torch.nn.functional.scaled_dot_product_attention(*inputs)
    output, _ = faulty_kernel.fused_attention(*inputs)
    assert torch.allclose(output, expected, atol=1e-4) is is_right


@torch.no_grad()
def test_the_picture_depends_on_attention_being_right():
    vae, latents = toy_vae.fitted_to(SCENE.reduce(2))
    assert (vae.decode(latents).sample - latents).abs().mean() < 0.05
    query = vae.decoder.mid_block.attentions[0].to_q
    query.weight.zero_(), query.bias.zero_()  # Attention that merely averages.
    assert (vae.decode(latents).sample - latents).abs().mean() > 0.1


@pytest.mark.parametrize(
    ("stock", "boosted", "log", "code", "words"),
    [
        (BLACK, SCENE, REPAIRED, 0, "Next"),
        (SCENE, SCENE, REPAIRED, 1, "nothing to repair"),
        (BLACK, SCENE, "rocm-boost: miopen took effect", 1, "did not run"),
        (BLACK, ImageChops.offset(SCENE, 1, 0), REPAIRED, 1, "is wrong"),
    ],
)
def test_the_conclusion(stock, boosted, log, code, words, tmp_path, capsys):
    runs = demo.Run(stock, ""), demo.Run(boosted, log)
    assert demo.conclude(SCENE, *runs, tmp_path / "demo.png") == code
    out = capsys.readouterr().out
    assert words in out
    assert re.findall(r"\d+\.\d+%", out) == [
        f"{demo.error(p, SCENE):.2%}" for p in (stock, boosted)
    ]


@pytest.mark.parametrize(
    ("is_terminal", "variables", "encoding", "has_colour"),
    [
        (True, {}, "utf-8", True),
        (True, {"NO_COLOR": "1"}, "utf-8", False),
        (True, {}, "ascii", False),
        (False, {}, "utf-8", False),
    ],
)
def test_pictures_are_letters_where_there_is_no_colour(
    is_terminal, variables, encoding, has_colour
):
    file = io.TextIOWrapper(io.BytesIO(), encoding)
    environ = {"TERM": "xterm-256color", **variables}
    console = Console(file=file, force_terminal=is_terminal, width=60, _environ=environ)
    pictures.show(console, [pictures.Panel("title", SCENE, "caption")] * 2)
    out = file.buffer.getvalue().decode()
    assert ("\N{UPPER HALF BLOCK}" in out) is has_colour
    assert ("@@@" in out) is not has_colour
    assert "\N{HORIZONTAL ELLIPSIS}" not in out


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_download_shows_while_it_runs(is_terminal, monkeypatch, capsys):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(steps, "LOG_SECONDS", 0.2)
    pip = "print('Downloading torch\\nProgress 5000000 of 900000000'); import time; time.sleep(1)"
    steps.Steps(2).run("Installing", [sys.executable, "-u", "-c", pip])
    out = capsys.readouterr().out
    assert out.startswith("[1/2] Installing\n")
    assert "5 of 900 MB  Downloading torch" in out
    assert ("\r" in out) is is_terminal


def test_a_step_that_fails_names_its_cause():
    with pytest.raises(SystemExit, match=r"(?s)Step 1 \(Installing\) failed.*No space left"):
        steps.Steps(1).run("Installing", [sys.executable, "-c", "exit('No space left')"])


@pytest.mark.slow
def test_a_rocm_torch_in_the_active_environment_is_borrowed_and_never_installed(tmp_path):
    active, target = tmp_path / "my env", tmp_path / "demo"
    venv.create(active, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": active}))
    (packages / "torch.py").write_text("__version__ = '2.11+rocm'\nclass version: hip = '7'")
    program = f"""if True:
        import runpy, sys
        from examples.steps import Steps
        run = Steps.run
        Steps.run = lambda self, title, command: (
            print(*command) if "pip" in command else run(self, title, [*command, "--without-pip"])
        )
        sys.argv[1:] = [{str(target)!r}]
        for _ in range(2):
            runpy.run_module("examples.prepare", run_name="__main__")
    """
    out = subprocess.check_output([active / "bin/python", "-c", program], cwd=rig.ROOT, text=True)
    installs = [line for line in out.splitlines() if "pip install" in line]
    assert sum("diffusers" in line for line in installs) == 1
    for install in installs:
        assert install.startswith(str(target))
        assert "torch" not in install.replace(str(tmp_path), "")
    found = prepare.ask(target / "bin/python", "import torch; print(torch.__file__)")
    assert found == str(packages / "torch.py")
