"""Every way to install: the hook runs, and an uninstall leaves nothing."""

import shutil
import subprocess
import sysconfig
from importlib import metadata

import pytest

from tests import rig
from tests.contract import subjects
from tests.rig.minimal_hosts import MinimalHosts
from tests.rig.venvs import Venv, call

pytestmark = pytest.mark.slow

PROGRAM = """
    import vllm.ray.ray_env
    say([is_patched(), getattr(sys.modules.get("rocm_boost"), "__file__", None)])
"""


def git_url(source, folder):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.egg-info"))
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
        call("git", *identity, *arguments, cwd=folder)
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize("installer", ["pip", "uv"])
@pytest.mark.parametrize("kind", ["wheel", "sdist", "git", "editable"])
def test_install_and_uninstall(installer, kind, source, dist, tmp_path):
    venv = Venv(tmp_path / "an environment with spaces")
    venv.uv("install", *metadata.requires("rocm-boost"))
    minimal, before = MinimalHosts(tmp_path / "minimal", venv.python), venv.files()
    if kind == "git":
        what = [git_url(source, tmp_path / "repository")]
    else:
        what = ["--editable", source] if kind == "editable" else [dist[kind]]

    getattr(venv, installer)("install", *what)
    patched, file = minimal.run(PROGRAM)
    assert patched
    assert file.startswith(str(source if kind == "editable" else venv.folder))
    assert '"hook": "startup"' in call(venv.scripts / "rocm-boost", "status", "--json")

    getattr(venv, installer)("uninstall", "rocm-boost")
    left = venv.files() ^ before
    if (installer, kind) == ("uv", "editable"):  # uv keeps the bytecode of setuptools' finder.
        left = {path for path in left if not path.match("__pycache__/__editable__*.pyc")}
    assert left == set()
    assert minimal.run(PROGRAM) == [False, None]


def test_a_target_install_needs_activate(dist, tmp_path):
    venv = Venv(tmp_path / "venv")
    minimal = MinimalHosts(tmp_path / "minimal", venv.python)
    venv.uv("install", "--target", minimal.folder, dist["wheel"])
    program = """
        import vllm.ray.ray_env, rocm_boost
        before = is_patched()
        rocm_boost.activate()
        say([before, is_patched()])
    """
    assert minimal.run(program) == [False, True]


ORDINARY_SCRIPT = """
import os, torch
from diffusers.models.attention_dispatch import dispatch_attention_fn
from sglang.multimodal_gen.runtime.layers.linear import apply_unquantized_linear
from vllm.v1.attention.ops.triton_prefill_attention import context_attention_fwd

torch.manual_seed(0)
torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
q, k, v = torch.randn(3, 130, 2, 64, dtype=torch.float16)
scores = torch.einsum("qhd,khd->hqk", q.float(), k.float()) / 8
expected = torch.einsum("hqk,khd->qhd", scores.softmax(-1), v.float())

def check(output, reference):
    torch.testing.assert_close(output.float(), reference, atol=0.02, rtol=0.02)

check(dispatch_attention_fn(q[None], k[None], v[None])[0], expected)
out = torch.empty_like(q)
context_attention_fwd(q, k, v, out, torch.tensor([0]), torch.tensor([130]), 130, is_causal=False)
check(out, expected)
x, weight = q.flatten(1), k.flatten(1)
check(apply_unquantized_linear(x, weight), x.float() @ weight.float().T)
"""


def test_the_wheel_boosts_an_ordinary_script_in_the_real_hosts(dist, tmp_path):
    venv = Venv(tmp_path / "venv")
    venv.uv("install", "--no-deps", dist["wheel"])
    patches = ["chunking", "prefill-tile", "gemm"]
    chosen = {
        "ROCM_BOOST_ARCH": subjects.ARCH,
        "ROCM_BOOST_ENABLE": ",".join(patches),
        "ROCM_BOOST_SET": f"{subjects.NO_LIMITS},chunking.rows=64",
        "ROCM_BOOST_LOG": "info",
    }
    variables = rig.environment(env=chosen, hosts={"vllm": "0.30.0"})
    # The hosts in the checkout's place. No `.pth` file runs from a folder on PYTHONPATH.
    hosts = sysconfig.get_path("purelib")
    variables["PYTHONPATH"] = variables["PYTHONPATH"].removesuffix(str(rig.ROOT)) + hosts
    command = [venv.python, "-c", ORDINARY_SCRIPT]
    done = subprocess.run(
        command, env=variables, cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    said = [line for line in done.stderr.splitlines() if "took effect" in line]
    assert [line.split()[1].partition("(")[0] for line in said] == patches
    assert done.stdout == ""
