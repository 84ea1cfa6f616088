"""Patches how vLLM turns the command line and `EngineArgs` into an engine's configuration.

All of these steps come before the first platform hook that sees the configuration.
"""

import argparse
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vllm_arc.config import device_flag


def add_device_flag_to(platform: Any) -> None:
    """Adds `--device` to the parser hook of a platform that is not ours.

    Without an Intel GPU another platform owns the hook. argparse would then call `--device xpu` an
    ambiguous prefix, instead of saying why there is no GPU.
    """
    if platform.is_unspecified() and Path(sys.argv[0]).name == "vllm":
        # With no platform at all, vLLM fails while it builds its parser, so parse the flag first.
        early = argparse.ArgumentParser(
            "vllm", argparse.SUPPRESS, add_help=False, allow_abbrev=False
        )
        device_flag.add_device_flag(early)
        early.parse_known_args()
    original = platform.pre_register_and_update

    def with_device_flag(parser: Any = None) -> None:
        original(parser)
        if parser is not None:
            device_flag.add_device_flag(parser)

    platform.pre_register_and_update = with_device_flag


def around_model_config(wrapper: Callable[[Any, Callable[[], Any]], Any]) -> None:
    """Makes `EngineArgs.create_model_config` call `wrapper(engine_args, original_step)`.

    vLLM rejects bitsandbytes in that step, and its errors do not say what to use instead.
    """
    from vllm import EngineArgs

    original = EngineArgs.create_model_config
    EngineArgs.create_model_config = lambda self: wrapper(self, lambda: original(self))


def translate_model_names(is_ours: Callable[[str], bool], translate: Callable[[Any], None]) -> None:
    """Lets `translate(engine_args)` replace a model's name before vLLM looks it up.

    vLLM has hooks for a config's format and for a loader, but it also lists and reads a model's
    files in many other places. In offline mode it looks the name up even as `EngineArgs` is made,
    which is skipped where `is_ours(name)`.
    """
    from vllm.engine import arg_utils

    def after_translating(step: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(step)
        def translated(engine_args: Any, *args: Any, **kwargs: Any) -> Any:
            translate(engine_args)
            return step(engine_args, *args, **kwargs)

        return translated

    owner, look_up = arg_utils.EngineArgs, arg_utils.get_model_path
    owner.create_engine_config = after_translating(owner.create_engine_config)
    owner.create_model_config = after_translating(owner.create_model_config)
    arg_utils.get_model_path = lambda name, *rest: name if is_ours(name) else look_up(name, *rest)


def default_to_absolute_positions() -> None:
    """Gives XLM-RoBERTa's config a setting that vLLM reads and Transformers 5 no longer saves."""
    from transformers import XLMRobertaConfig

    XLMRobertaConfig.position_embedding_type = "absolute"


def set_turboquant_boundary(choose: Callable[[Any], int | None]) -> None:
    """Lets `choose(engine_args)` say how many layers at each end TurboQuant leaves in 16 bits.

    vLLM adds those layers to the user's --kv-cache-dtype-skip-layers, and has no setting for their
    number. A result of None keeps vLLM's number.
    """
    from vllm import EngineArgs
    from vllm.model_executor.layers.quantization.turboquant.config import TurboQuantConfig

    create, skip_layers = EngineArgs.create_engine_config, TurboQuantConfig.get_boundary_skip_layers

    @functools.wraps(create)
    def create_engine_config(engine_args: Any, *args: Any, **kwargs: Any) -> Any:
        count = choose(engine_args)
        chosen = skip_layers if count is None else functools.partial(skip_layers, n=count)
        TurboQuantConfig.get_boundary_skip_layers = staticmethod(chosen)
        try:
            return create(engine_args, *args, **kwargs)
        finally:
            TurboQuantConfig.get_boundary_skip_layers = staticmethod(skip_layers)

    EngineArgs.create_engine_config = create_engine_config


def set_batch_defaults(choose: Callable[[], tuple[int, int]]) -> None:
    """Takes the defaults of max_num_batched_tokens and max_num_seqs from `choose()`.

    vLLM's own suit cards of 40 GB and more. A platform hook cannot replace them, because by then it
    cannot tell a default from a user's choice.
    """
    from vllm import EngineArgs
    from vllm.usage.usage_lib import UsageContext

    def defaults(world_size: int) -> tuple[dict[Any, int], ...]:
        return tuple(dict.fromkeys((*UsageContext, None), size) for size in choose())

    EngineArgs.get_batch_defaults = staticmethod(defaults)


@functools.cache
def keep_capture_sizes_for_gpt_oss() -> None:
    """Undoes the 80 or so capture sizes that vLLM gives gpt-oss, which suit far larger cards.

    The platform's hook comes later, and would take them for the user's choice.
    """
    from vllm.model_executor.models.config import GptOssForCausalLMConfig

    update = GptOssForCausalLMConfig.verify_and_update_config
    names = "prefill_cudagraph_capture_token_sizes", "max_decode_cudagraph_capture_requests"

    def keeping_sizes(config: Any) -> None:
        given = {name: getattr(config.compilation_config, name) for name in names}
        update(config)
        for name, value in given.items():
            setattr(config.compilation_config, name, value)

    GptOssForCausalLMConfig.verify_and_update_config = staticmethod(keeping_sizes)
