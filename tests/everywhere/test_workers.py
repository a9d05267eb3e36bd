"""Workers get the same patches and the same kill switches as the program that starts them."""

import json
import tempfile

import pytest

from tests import rig
from tests.contract import subjects
from tests.rig.boost import boosted

# Both have a rule for this card, and chunking would come first.
VARIABLES = {
    "ROCM_BOOST_ARCH": "gfx1151",
    "ROCM_BOOST_DISABLE": "chunking",
    "ROCM_BOOST_SET": subjects.NO_LIMITS,
}


def assert_alike(folder, workers):
    for worker in workers:
        seen = json.loads((folder / worker).read_text())
        assert (seen["kv-layout"], seen["chunking"]) == (["on", 1], ["disabled", 0]), worker


def test_fork_and_spawn(tmp_path):
    rig.run(["-m", "tests.everywhere.worker", tmp_path, "fork", "spawn"], env=VARIABLES)
    assert_alike(tmp_path, ["parent", "fork", "spawn"])


def test_torchrun(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    # Through a file: torch's TCP store listens on every interface, and asks DNS about its peers.
    torchrun += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file"]
    torchrun += [f"--rdzv-endpoint={tmp_path / 'rendezvous'}"]
    variables = {**VARIABLES, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    rig.run([*torchrun, "-m", "tests.everywhere.worker", tmp_path], env=variables)
    assert_alike(tmp_path, ["0", "1"])


def test_a_local_ray():
    variables = {
        "ROCM_BOOST_ARCH": "gfx1151",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system: loopback only.
        "RAY_ADDRESS": None,
    }
    with tempfile.TemporaryDirectory(prefix="ray") as short:  # Ray puts sockets in it.
        seen = rig.run(["-m", "tests.everywhere.ray_driver", short], env=variables).json
    assert seen == {
        "killed before its imports": 0,
        "inherited": 1,
        "killed after its imports": 0,
        "revived": 1,
    }


@pytest.mark.parametrize("version", [rig.RELEASES["vllm"][0], rig.RELEASES["vllm"][-1]])
def test_vllm_passes_our_variables_on_even_with_everything_disabled(version, tmp_path):
    (tmp_path / "ray_non_carry_over_env_vars.json").write_text('["ROCM_BOOST_HOME"]')
    program = """
        import json, os, vllm
        from vllm.ray.ray_env import get_env_vars_to_copy
        from vllm.utils.system_utils import update_environment_variables

        def ours(names):
            return sorted(name for name in names if name.startswith("ROCM_BOOST_"))

        lists = [ours(get_env_vars_to_copy(destination="workers"))]
        if os.path.exists(f"{vllm.__path__[0]}/v1/executor/ray_env_utils.py"):
            from vllm.v1.executor import ray_env_utils as utils
            lists.append(ours(utils.get_driver_env_vars(set())))
            from tests.everywhere.ray_executor import actors_runtime_env
            lists.append(ours(actors_runtime_env()["env_vars"]))

        import vllm.v1.attention.ops.triton_prefill_attention as host
        stock = host._fwd_kernel
        update_environment_variables({"ROCM_BOOST_DISABLE": ""})
        print(json.dumps([lists, host._fwd_kernel.__wrapped__ is stock]))
    """
    env = {"ROCM_BOOST_ARCH": "gfx1151", "ROCM_BOOST_DISABLE": "all", "VLLM_CONFIG_ROOT": tmp_path}
    lists, patched_late = rig.run(program, env=env, hosts={"vllm": version}).json
    count = 1 if version == rig.RELEASES["vllm"][0] else 3
    assert lists == [["ROCM_BOOST_ARCH", "ROCM_BOOST_DISABLE"]] * count
    assert patched_late


def test_only_the_executor_adds_our_variables_and_the_users_runtime_env_wins():
    program = """
        import json
        from vllm.v1.executor.ray_env_utils import update_runtime_env_for_worker_import
        from tests.everywhere.ray_executor import actors_runtime_env

        sent = actors_runtime_env(ROCM_BOOST_DISABLE="miopen")["env_vars"]
        print(json.dumps([update_runtime_env_for_worker_import({}), sent]))
    """
    from_helper, sent = rig.run(program, env=VARIABLES).json
    assert from_helper == {}  # vLLM's own tests hold it to that.
    assert (sent["ROCM_BOOST_ARCH"], sent["ROCM_BOOST_DISABLE"]) == ("gfx1151", "miopen")


def test_a_variable_that_the_program_sets_counts_from_the_hosts_next_import(toys):
    toys.write({"vllm/unrelated.py": ""})
    program = """
        import os, torch, vllm.ray.ray_env
        torch.cuda.init()
        seen = [os.environ.get("MIOPEN_SEARCH_CUTOFF")]
        os.environ["ROCM_BOOST_DISABLE"] = "miopen"
        import vllm.unrelated
        say([*seen, os.environ.get("MIOPEN_SEARCH_CUTOFF")])
    """
    assert toys.run(program, env={"TOY_CARD": "gfx1201"}) == ["1", None]


def test_no_trial_while_vllm_profiles_memory(monkeypatch):
    import torch
    from vllm.utils import mem_utils

    from rocm_boost.tuning import conditions

    for query in ("empty_cache", "reset_peak_memory_stats", "memory_reserved"):
        monkeypatch.setattr(torch.accelerator, query, lambda *_: 0)
    monkeypatch.setattr(torch.accelerator, "memory_stats", lambda *_: {})
    monkeypatch.setattr(mem_utils, "device_memory_info", lambda *_: (2**30, 2**31))
    baseline = mem_utils.MemorySnapshot(device="cpu")
    with boosted(arch="gfx1151"):
        with mem_utils.memory_profiling(baseline, weights_memory=7) as result:
            assert conditions.bad_moment() == "vLLM is profiling memory"
        assert (conditions.bad_moment(), result.weights_memory) == (None, 7)
        with pytest.raises(MemoryError), mem_utils.memory_profiling(baseline):
            raise MemoryError
        assert conditions.bad_moment() is None
