"""vLLM on Intel Arc GPUs. The two entry points import nothing until vLLM calls them."""

from vllm_arc import aliases

aliases.install()


def register_platform() -> str | None:
    """Returns the platform's class path, or None to leave vLLM's own choice alone."""
    from vllm_arc import device, patches

    patches.install(patches.Stage.DISCOVERY)
    # A mistyped VLLM_ARC_DEVICE still selects the platform, whose import then reports it. vLLM
    # would reduce an exception here to a warning.
    try:
        return "vllm_arc.platform.ArcPlatform" if device.find_device() else None
    except device.DeviceError:
        return "vllm_arc.platform.ArcPlatform"


def register_components() -> None:
    """Installs our quantization methods and engine patches, if vLLM has chosen our platform."""
    from vllm.platforms import current_platform

    from vllm_arc import patches

    is_ours = type(current_platform).__module__ == "vllm_arc.platform"
    patches.install(patches.Stage.ENGINE if is_ours else patches.Stage.OTHER_PLATFORM)
