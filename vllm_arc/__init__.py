"""vLLM on Intel Arc GPUs. The two entry points import nothing until vLLM calls them."""


def register_platform() -> str | None:
    """The platform's class path, or None to leave vLLM's own choice alone."""
    from vllm_arc import device

    # A mistyped switch still selects the platform, whose import then reports it. vLLM would
    # reduce an exception here to a warning.
    try:
        return "vllm_arc.platform.ArcPlatform" if device.find() else None
    except device.DeviceError:
        return "vllm_arc.platform.ArcPlatform"


def register_components() -> None:
    from vllm.platforms import current_platform

    if type(current_platform).__module__ == "vllm_arc.platform":
        import vllm_arc.quantization.sym_int4  # noqa: F401
    else:
        from vllm_arc import compat

        compat.add_device_flag_to(current_platform)
