"""vLLM's workers get the same patches and kill switches as the program that starts them."""

import tempfile
from unittest import mock

import pytest

import rocm_boost
from tests import rig
from tests.rig.boost import boosted
from tests.rig.installation import patch, site

pytestmark = pytest.mark.slow

VARIABLES = {"ROCM_BOOST_ARCH": "gfx1151", "ROCM_BOOST_DISABLE": "chunking"}


def test_a_local_ray():
    variables = {
        "ROCM_BOOST_ARCH": "gfx1151",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system: loopback only.
        "RAY_ADDRESS": None,
    }
    with tempfile.TemporaryDirectory(prefix="ray") as short:  # Ray puts sockets in it.
        seen = rig.run(["-m", "tests.hosts.vllm.ray_driver", short], env=variables).json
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
            from tests.hosts.vllm.ray_executor import actors_runtime_env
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
        from tests.hosts.vllm.ray_executor import actors_runtime_env

        sent = actors_runtime_env(ROCM_BOOST_DISABLE="miopen")["env_vars"]
        print(json.dumps([update_runtime_env_for_worker_import({}), sent]))
    """
    from_helper, sent = rig.run(program, env=VARIABLES).json
    assert from_helper == {}  # vLLM's own tests hold it to that.
    assert (sent["ROCM_BOOST_ARCH"], sent["ROCM_BOOST_DISABLE"]) == ("gfx1151", "miopen")


@pytest.mark.parametrize("switch", ["worker-settings", "vllm.ray-variables"])
def test_passing_the_variables_on_has_a_state_and_a_kill_switch(switch):
    from vllm.ray import ray_env

    stock = ray_env.get_env_vars_to_copy
    for disable, expected in ((None, ("on", 1)), (switch, ("disabled", 0))):
        with boosted(arch="gfx1151", disable=disable):
            assert ("ROCM_BOOST_HOME" in ray_env.get_env_vars_to_copy()) == (not disable)
            assert (ray_env.get_env_vars_to_copy is stock) == bool(disable)
            found = site(rocm_boost.status(), "worker-settings", "vllm.ray-variables")
        assert (found["state"], found["calls"]) == expected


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
        assert patch(rocm_boost.status(), "trial-pause")["calls"] == 2
    with boosted(arch="gfx1151", disable="trial-pause"), mem_utils.memory_profiling(baseline):
        assert conditions.bad_moment() is None
        assert patch(rocm_boost.status(), "trial-pause")["state"] == "disabled"


@pytest.mark.parametrize("is_extensible", [True, False])
def test_no_trial_in_the_steps_that_size_an_extensible_cache_but_in_the_capture(is_extensible):
    import torch
    from vllm.distributed import parallel_state
    from vllm.v1.worker import gpu_worker

    from rocm_boost.tuning import conditions

    worker, paused = mock.MagicMock(), []
    worker.cache_config.enable_extensible_kv_cache = is_extensible
    group, context = mock.MagicMock(device_communicator=None), mock.MagicMock()

    def warm_up():
        paused.append(conditions.is_paused())
        with parallel_state.GroupCoordinator.graph_capture(group, context):
            paused.append(conditions.is_paused())

    worker._compile_or_warm_up_model = warm_up
    streams = {"current_stream": lambda: context.stream, "stream": mock.MagicMock()}
    with boosted(arch="gfx1151"), mock.patch.multiple(torch.cuda, **streams):
        gpu_worker.Worker.compile_or_warm_up_model(worker)
    assert paused == [is_extensible, False]


@pytest.mark.parametrize(("disable", "is_paused"), [("", True), ("vllm.cache-sizing", False)])
def test_no_trial_while_vllm_sizes_its_cache(disable, is_paused):
    from vllm.v1.worker import gpu_worker

    from rocm_boost.tuning import conditions

    def profile_run(**_):
        raise MemoryError(conditions.is_paused())

    worker = mock.MagicMock()
    worker.model_runner.profile_run = profile_run
    with boosted(arch="gfx1151", disable=disable):
        with pytest.raises(MemoryError, match=str(is_paused)):
            gpu_worker.Worker.determine_available_memory(worker)
        assert not conditions.is_paused()
