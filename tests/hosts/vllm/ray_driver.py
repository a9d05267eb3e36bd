"""Hands variables to actors of a real local Ray as vLLM's executors do, and prints what ran."""

import json
import os
import sys
from unittest import mock

import ray
from vllm.ray.ray_env import get_env_vars_to_copy

from tests.hosts.vllm.ray_executor import actors_runtime_env


@ray.remote(num_cpus=0)
class Worker:
    def receive(self, variables):
        from vllm.utils.system_utils import update_environment_variables

        update_environment_variables(variables)

    def work(self):
        """The calls that the repair took."""
        from rocm_boost.bench import workloads
        from rocm_boost.state import process
        from tests.contract import checks, subjects

        shape = {"tokens": 64, "heads": 2, "head_dim": 72}
        job = workloads.build("vllm:vision_sdpa", "cpu", "bfloat16", **shape)
        before = process.calls("vision-attention")
        assert subjects.error_of(job.run(), job.reference()) < checks.TOLERANCE
        return process.calls("vision-attention") - before


def send(worker):
    variables = {name: os.environ[name] for name in get_env_vars_to_copy() if name in os.environ}
    worker.receive.remote(variables)
    return ray.get(worker.work.remote())


# Even with no dashboard and no usage statistics, this server asks cloud metadata addresses.
with mock.patch("ray._private.node.Node.start_api_server"):
    ray.init(
        address="local",
        num_cpus=1,
        num_gpus=0,
        include_dashboard=False,
        log_to_driver=False,
        object_store_memory=80 * 2**20,
        _node_ip_address="127.0.0.1",
        _temp_dir=sys.argv[1],
    )
try:
    seen = {}
    # The cluster has started, so from here on its processes inherit nothing from the driver.
    os.environ["ROCM_BOOST_DISABLE"] = "vision-attention"
    early = Worker.options(runtime_env=actors_runtime_env()).remote()
    seen["killed before its imports"] = ray.get(early.work.remote())
    late = Worker.remote()
    seen["inherited"] = ray.get(late.work.remote())
    seen["killed after its imports"] = send(late)
    os.environ["ROCM_BOOST_DISABLE"] = ""
    seen["revived"] = send(late)
finally:
    ray.shutdown()
print(json.dumps(seen))
