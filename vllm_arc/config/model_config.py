"""Wraps the step in which vLLM builds a `ModelConfig`, the first that sees the engine's options."""

import os
import re
from collections.abc import Callable

from vllm import AsyncEngineArgs, EngineArgs
from vllm import envs as vllm_envs
from vllm.config import ModelConfig

from vllm_arc.config import cuda_only_models, encoder_decoder, hf_config, modalities
from vllm_arc.config.kernel_options import drop_kernel_choices
from vllm_arc.config.unsupported_options import refuse_options
from vllm_arc.parallel import affinity
from vllm_arc.quantization import configs


def _works_in_this_process(arguments: EngineArgs) -> bool:
    """Returns whether the engine's only worker will run in the caller's process, as for LLM()."""
    sizes = (arguments.tensor_parallel_size, arguments.pipeline_parallel_size)
    return (
        max(*sizes, arguments.data_parallel_size, vllm_envs.VLLM_DP_SIZE) == 1
        and arguments.distributed_executor_backend in (None, "uni")
        and os.environ.get("VLLM_ENABLE_V1_MULTIPROCESSING", "0") == "0"
        and not isinstance(arguments, AsyncEngineArgs)
    )


def check_and_create_model_config(
    arguments: EngineArgs, create: Callable[[], ModelConfig]
) -> ModelConfig:
    """Checks the options, runs vLLM's `create`, and checks and corrects its result.

    Raises ValueError for an option, an architecture or a quantization method that is not served.
    """
    refuse_options(arguments)
    drop_kernel_choices(arguments)
    # vLLM next asks about the card. That starts the runtime, which then ignores a change of mask.
    device_id = (arguments.device_ids or [None])[0]
    if _works_in_this_process(arguments) and not isinstance(device_id, str):
        affinity.start_on_one_card(device_id)
    try:
        with cuda_only_models.refusing_what_cannot_be_imported():
            model = create()
            has_way_round = cuda_only_models.THROUGH_TRANSFORMERS.intersection(model.architectures)
            if has_way_round and arguments.model_impl == "auto":
                arguments.model_impl = "transformers"
                model = create()
    except (ValueError, OSError) as error:
        if unknown := re.search(r"Unknown quantization method: ([\w-]+)", str(error)):
            raise configs.refuse_method(unknown[1]) from None
        raise
    stored_only = (*configs.ModelOptConfig.names, *configs.QuarkConfig.names)
    if model.quantization not in (None, *configs.SERVED) or (
        model.quantization in stored_only and not model.model_arch_config.quantization_config
    ):
        raise configs.refuse_method(model.quantization)
    if model.quantization_config is not None:
        raise configs.refuse("--quantization-config")
    hf_config.apply(model)
    modalities.apply(model)
    encoder_decoder.fit_one_input_in_a_step(arguments, model)
    # vLLM would force its Triton attention on Gemma 4, because its layers have two head sizes.
    if (
        model.hf_text_config.model_type.startswith("gemma4")
        and not arguments.attention_config.backend
    ):
        arguments.attention_backend = arguments.attention_backend or "CUSTOM"
    return model
