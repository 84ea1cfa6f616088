"""Changes to vLLM, Transformers and torch that they have no hook for, each with its reason.

`install` applies them, in the stages of vLLM's start. `on_demand` has those that belong to one
model or engine. tests/contracts/ holds what each of them assumes of the patched code.

A stage imports its modules only when it is reached, because the early stages run while vLLM itself
is still being imported.
"""

import enum


class Stage(enum.Enum):
    """A moment at which vLLM calls the plugin."""

    DISCOVERY = enum.auto()  # vLLM is looking for a platform
    PLATFORM = enum.auto()  # it has chosen ours, and is importing it
    OTHER_PLATFORM = enum.auto()  # it is loading its general plugins, and did not choose ours
    ENGINE = enum.auto()  # it is loading its general plugins, and chose our platform
    CONFIG = enum.auto()  # it has built an engine's configuration
    WORKER = enum.auto()  # it is about to make a worker


def _at_discovery() -> None:
    from vllm_arc.patches import logs

    logs.silence_absent_torchcodec()


def _with_our_platform() -> None:
    from vllm_arc.patches import failed_start, logs

    logs.apply_corrections()
    failed_start.print_refusals_last()


def _on_another_platform() -> None:
    from vllm.platforms import current_platform

    from vllm_arc.patches import engine_args, failed_start

    if current_platform.is_unspecified():
        failed_start.print_refusals_last()  # vLLM is about to say that there is no device
    engine_args.add_device_flag_to(current_platform)


def _before_an_engine() -> None:
    from vllm_arc.config import (
        additional_config,
        gguf_arguments,
        host_offload,
        model_config,
        sizing,
    )
    from vllm_arc.device import current_device
    from vllm_arc.gguf.locate import names_gguf
    from vllm_arc.patches import (
        engine_args,
        engine_process,
        logs,
        metrics,
        modalities,
        parallel,
        refusals,
        requests,
        server,
        sleep,
        speech,
        stopping,
        waits,
    )
    from vllm_arc.quantization import configs

    configs.register()
    host_offload.register_kv_offloading_spec()
    engine_args.around_model_config(model_config.check_and_create_model_config)
    engine_args.default_to_absolute_positions()
    engine_args.keep_capture_sizes_for_gpt_oss()
    engine_args.set_batch_defaults(lambda: sizing.batch_defaults(current_device().total_memory()))
    engine_args.set_turboquant_boundary(additional_config.boundary_layers)
    engine_args.translate_model_names(names_gguf, gguf_arguments.translate)
    engine_process.apply()
    logs.silence_our_scheduler()
    logs.silence_replaced_kernels()
    metrics.apply()
    modalities.apply()
    parallel.apply()
    refusals.advise_on_the_kv_cache()
    requests.apply()
    server.guard_every_route()
    server.ask_for_no_more_files_than_allowed()
    sleep.apply()
    speech.apply()
    stopping.allow_time_to_exit()
    if stopping.is_the_server():
        stopping.let_ctrl_c_interrupt_the_start()
    waits.apply()


def _with_a_config() -> None:
    from vllm_arc.patches import failed_start, server

    failed_start.forget()
    server.exit_with_an_error_when_the_engine_dies()


def _before_a_worker() -> None:
    from vllm_arc.device import current_device
    from vllm_arc.patches import logs, worker

    if not current_device().is_gpu:
        logs.silence_pageable_memory()
    worker.prepare_worker(current_device())


_INSTALLERS = {
    Stage.DISCOVERY: _at_discovery,
    Stage.PLATFORM: _with_our_platform,
    Stage.OTHER_PLATFORM: _on_another_platform,
    Stage.ENGINE: _before_an_engine,
    Stage.CONFIG: _with_a_config,
    Stage.WORKER: _before_a_worker,
}


def install(stage: Stage) -> None:
    """Applies the patches of `stage` to this process."""
    _INSTALLERS[stage]()
