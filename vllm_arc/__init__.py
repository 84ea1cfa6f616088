"""vLLM on Intel Arc GPUs. The two entry points import nothing until vLLM calls them."""

from vllm_arc import aliases

aliases.install()


def register_platform() -> str | None:
    """The platform's class path, or None to leave vLLM's own choice alone."""
    from vllm_arc import compat, device

    compat.silence_absent_torchcodec()
    # A mistyped switch still selects the platform, whose import then reports it. vLLM would
    # reduce an exception here to a warning.
    try:
        return "vllm_arc.platform.ArcPlatform" if device.find_device() else None
    except device.DeviceError:
        return "vllm_arc.platform.ArcPlatform"


def register_components() -> None:
    from vllm.platforms import current_platform

    from vllm_arc import compat

    if type(current_platform).__module__ == "vllm_arc.platform":
        from vllm_arc.config import additional_config, sizing, unsupported
        from vllm_arc.device import current_device
        from vllm_arc.patches import parallel, requests, server
        from vllm_arc.quantization import configs

        configs.register()
        compat.around_model_config(unsupported.check_and_create_model_config)
        compat.default_to_absolute_positions()
        compat.set_batch_defaults(lambda: sizing.batch_defaults(current_device().total_memory()))
        compat.set_turboquant_boundary(additional_config.boundary_layers)
        compat.silence_our_scheduler()
        compat.silence_replaced_kernels()
        parallel.apply()
        requests.apply()
        server.guard_every_route()
    else:
        compat.add_device_flag_to(current_platform)
