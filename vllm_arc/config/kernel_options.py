"""Ignores the engine options that only choose among vLLM's kernels, since ours are used."""

from vllm import EngineArgs
from vllm.logger import init_logger
from vllm.triton_utils import HAS_TRITON

from vllm_arc.device import current_device

logger = init_logger(f"vllm.{__name__}")

# Each option, with the value that leaves the choice to the platform.
KERNEL_OPTIONS = {
    "attention_backend": None,
    "gdn_prefill_backend": None,
    "linear_backend": "auto",
    "mamba_backend": EngineArgs.mamba_backend,
    "mamba_prefill_backend": EngineArgs.mamba_prefill_backend,
    "mamba_ssu_algorithm": None,
    "mm_encoder_attn_backend": None,
    "moe_backend": "auto",
}


def _is_ours_or_usable(attention_backend: str) -> bool:
    has_triton = HAS_TRITON and current_device().is_gpu
    return attention_backend == "CUSTOM" or (attention_backend == "TRITON_ATTN" and has_triton)


def _choice_to_drop(option: str, value: object) -> str | None:
    """Returns the name of the kernels that `value` chooses, unless that choice can stand."""
    name = getattr(value, "name", str(value))
    is_usable = option == "attention_backend" and _is_ours_or_usable(name.upper())
    return None if value in (None, "auto", KERNEL_OPTIONS[option]) or is_usable else name


def drop_kernel_choices(arguments: EngineArgs) -> None:
    """Resets `KERNEL_OPTIONS`, and logs in one line which of them were set.

    Recipes for other Intel stacks name those stacks' kernels. The choice changes no result, so it
    is dropped rather than refused.
    """
    places = [(arguments, name, name) for name in KERNEL_OPTIONS]
    places.append((arguments.attention_config, "backend", "attention_backend"))
    places += [(arguments.kernel_config, name, name) for name in ("linear_backend", "moe_backend")]
    dropped = []
    for owner, field, option in places:
        value = getattr(owner, field)
        if name := _choice_to_drop(option, value):
            setattr(owner, field, KERNEL_OPTIONS[option])
            dropped.append(f"--{option.replace('_', '-')} {name}")
    for option in KERNEL_OPTIONS:
        drafter = arguments.speculative_config or {}
        if name := _choice_to_drop(option, drafter.get(option)):
            arguments.speculative_config = drafter | {option: None}
            dropped.append(f"the drafter's {option} {name}")
    if dropped:
        logger.info("vllm-arc uses its own kernels, so it ignores %s.", ", ".join(dropped))
