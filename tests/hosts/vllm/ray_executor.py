"""vLLM's V2 Ray executor, as far as it runs without a model."""

from types import SimpleNamespace

from vllm.v1.executor.ray_executor_v2 import RayExecutorV2


def actors_runtime_env(**users_variables):
    """What the executor starts its actors with, given a user's `ray_runtime_env`."""
    executor = object.__new__(RayExecutorV2)
    executor.parallel_config = SimpleNamespace(
        ray_runtime_env={"env_vars": users_variables}, ray_workers_use_nsight=False
    )
    return executor._build_runtime_env()
