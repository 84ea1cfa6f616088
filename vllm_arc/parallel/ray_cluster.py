"""Ray's part in giving a worker its own card. Nothing here imports torch or vLLM."""

import os
from typing import Any

from vllm_arc import envs


def treat_gpus_as_intel() -> None:
    """Makes Ray assign GPUs through ZE_AFFINITY_MASK.

    It runs first in each of Ray's workers, before our other code is imported. Ray itself detects
    Intel GPUs only through dpctl, whose probe would start the runtime.
    """
    from ray._private import accelerators, worker

    intel = accelerators.IntelGPUAcceleratorManager
    managers = {m.get_resource_name(): m for m in accelerators.get_all_accelerator_managers()}
    vars(accelerators.get_accelerator_manager_for_resource)[
        "_resource_name_to_accelerator_manager"
    ] = managers | {"GPU": intel}
    visible = intel.get_current_process_visible_accelerator_ids()
    worker.global_worker.original_visible_accelerator_ids["GPU"] = visible


def prepare(parallel: Any) -> None:
    """Checks that a Ray cluster exists, and passes our variables and setup hook to its workers."""
    try:
        import ray
        from ray._private import ray_constants, services
    except ImportError:
        raise ValueError("Ray is not installed. Install the extra vllm-arc[ray].") from None
    if not (ray.is_initialized() or services.get_ray_address_from_environment("", None)):
        raise ValueError(
            "There is no Ray cluster, and Ray cannot count Intel GPUs itself. Run `ray start "
            "--head --num-gpus N` first, or leave out --distributed-executor-backend."
        )
    runtime = dict(parallel.ray_runtime_env or {})
    variables = {name: os.environ[name] for name in envs.VARIABLES if name in os.environ}
    variables[ray_constants.WORKER_PROCESS_SETUP_HOOK_ENV_VAR] = f"{__name__}.treat_gpus_as_intel"
    parallel.ray_runtime_env = {**runtime, "env_vars": {**runtime.get("env_vars", {}), **variables}}
