"""Workers get the same patches and the same kill switches as the program that starts them."""

import json

import pytest

from tests import rig
from tests.contract import subjects
from tests.rig.records import recorded_runs

pytestmark = pytest.mark.slow

# Both have a rule for this card, and chunking would come first.
VARIABLES = {
    "ROCM_BOOST_ARCH": "gfx1151",
    "ROCM_BOOST_DISABLE": "chunking",
    "ROCM_BOOST_SET": subjects.NO_LIMITS,
}


def assert_alike(folder, workers):
    (run,) = recorded_runs(folder / "home")
    calls = {patch["name"]: patch["calls"] for patch in run["patches"] if patch["calls"]}
    assert (run["program"], run["processes"]) == ("tests.runtime.worker", len(workers))
    assert (calls, run["disabled"]) == ({"kv-layout": len(workers)}, ["chunking"])
    for worker in workers:
        seen = json.loads((folder / worker).read_text())
        assert (seen["kv-layout"], seen["chunking"]) == (["on", 1], ["disabled", 0]), worker


def test_fork_and_spawn(tmp_path):
    variables = {**VARIABLES, "ROCM_BOOST_HOME": tmp_path / "home"}
    rig.run(["-m", "tests.runtime.worker", tmp_path, "fork", "spawn"], env=variables)
    assert_alike(tmp_path, ["parent", "fork", "spawn"])


def test_torchrun(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    # Through a file: torch's TCP store listens on every interface, and asks DNS about its peers.
    torchrun += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file"]
    torchrun += [f"--rdzv-endpoint={tmp_path / 'rendezvous'}"]
    variables = {**VARIABLES, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    variables["ROCM_BOOST_HOME"] = tmp_path / "home"
    rig.run([*torchrun, "-m", "tests.runtime.worker", tmp_path], env=variables)
    assert_alike(tmp_path, ["0", "1"])


def test_a_variable_that_the_program_sets_counts_from_the_hosts_next_import(minimal):
    minimal.write({"vllm/unrelated.py": ""})
    program = """
        import os, torch, vllm.ray.ray_env
        torch.cuda.init()
        seen = [os.environ.get("MIOPEN_SEARCH_CUTOFF")]
        os.environ["ROCM_BOOST_DISABLE"] = "miopen"
        import vllm.unrelated
        say([*seen, os.environ.get("MIOPEN_SEARCH_CUTOFF")])
    """
    assert minimal.run(program, env={"MINIMAL_CARD": "gfx1201"}) == ["1", None]
