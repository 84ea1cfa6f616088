"""Re-exports what has moved to `vllm_arc.patches`."""

# ruff: noqa: F401
from vllm_arc.patches.engine_args import (
    add_device_flag_to,
    around_model_config,
    default_to_absolute_positions,
    set_batch_defaults,
    set_turboquant_boundary,
)
from vllm_arc.patches.logs import (
    silence_absent_torchcodec,
    silence_our_scheduler,
    silence_replaced_kernels,
)
from vllm_arc.patches.on_demand import (
    call_through_dynamo,
    forget_image_features,
    interpolate_patch_positions_in_torch,
    keep_process_groups_while,
    kv_cache_made_by,
    noting_dropped_weights,
    set_forward,
    set_transformers_rotary,
    take_compiled_modules,
    transformers_modules,
)
from vllm_arc.patches.server import exit_with_an_error_when_the_engine_dies
from vllm_arc.patches.torch_api import torch_replacements
from vllm_arc.patches.worker import prepare_worker, set_default_loader, set_experts_method
