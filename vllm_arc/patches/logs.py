"""Corrects the lines of vLLM's and torch's logs that would mislead a user of vllm-arc.

A line is dropped only if it is false here, and a warning becomes information only if it tells of
what was asked for. No setting avoids any of them.
"""

import functools
import logging
import re

_WIDE_FLOATS = r"torch\.(float32|bfloat16|float16)"
_KV_CACHE_SCALES = "vllm.model_executor.layers.quantization.kv_cache"
# Rows of (a logger, a pattern for the start of its message, what replaces that at the level INFO).
# None drops the line.
CORRECTIONS: tuple[tuple[str, str, str | None], ...] = (
    # vLLM imports torch's extension builder, which finds a CUDA toolkit that we do not use.
    ("torch.utils.cpp_extension", "No CUDA runtime is found", None),
    # It is the platform that has chosen another compile backend, whose passes are our own.
    ("vllm.config.vllm", "Inductor compilation was disabled by user settings", None),
    ("vllm.config.compilation", "Enabled custom fusions", None),
    ("vllm.config.kernel", "Final IR op priority", None),
    ("vllm.config.vllm", "Enforce eager set.*", "--enforce-eager turns off fusion and graphs."),
    # These parts of the configuration are mostly settings for Inductor and for CUDA's kernels.
    (
        "vllm.v1.engine.core",
        "(Initializing a V1 .*), observability_config=.*(, seed=.*), compilation_config=.*",
        r"\1\2",
    ),
    # The model's dtype is logged once. vLLM repeats it for each tensor that it converts.
    (
        "vllm.model_executor.models.utils",
        rf"Attempted to load weight \S+ with dtype {_WIDE_FLOATS} .* {_WIDE_FLOATS}$",
        None,
    ),
    # engine_args.keep_capture_sizes_for_gpt_oss() undoes it.
    ("vllm.model_executor.models.config", "Overriding max cuda graph capture size", None),
    # vLLM advises against any step below 8,192 tokens, but ours leave room for the cache.
    ("vllm.config.vllm", r"max_num_scheduled_tokens is set to \d{4} ", None),
    # LLM() keeps its engine in the caller's process by our default.
    ("vllm.engine.arg_utils", "The global random seed is set to", r"\g<0>"),
    # The API is ours to follow, and --kv-offloading-size is the only way to it.
    ("vllm.distributed.kv_transfer.kv_connector.v1.base", "Initializing KVConnectorBase_V1", None),
    # Audio is read with PyAV.
    ("vllm.multimodal.media.audio", "torchcodec unavailable", None),
    # vLLM turns its own default off.
    ("vllm.config.model", "Model does not support mm_device_do_normalize", None),
    # Most chat models bring their own sampling defaults.
    ("vllm.config.model", "Default vLLM sampling parameters have been overridden", r"\g<0>"),
    # A default context that does not fit is made automatic, although the user gave no such flag.
    ("vllm.v1.core.kv_cache_planning", "--max-model-len auto reduced", "The free memory reduced"),
    # Our attention keeps queries and probabilities in 16 bits, and is not FlashAttention's code.
    (_KV_CACHE_SCALES, "Checkpoint does not provide a q scaling factor", None),
    (_KV_CACHE_SCALES, "Using uncalibrated q_scale", None),
    ("vllm.engine.arg_utils", r"\w+ is not yet compatible with FlashAttention", None),
    # These follow from the cache format, the number of drafts and the model's kinds of layers.
    (_KV_CACHE_SCALES, "Using KV cache scaling factor", r"\g<0>"),
    ("vllm.v1.worker.gpu.spec_decode.mtp.config", "Enabling num_speculative_tokens", r"\g<0>"),
    ("vllm.v1.core.kv_cache_planning", r"Add \d+ padding layers", r"\g<0>"),
)


def _correct(logger_name: str, pattern: str, replacement: str | None) -> None:
    def correct(record: logging.LogRecord) -> bool:
        if not (match := re.match(pattern, message := record.getMessage(), re.DOTALL)):
            return True
        if replacement is None:
            return False
        record.msg, record.args = match.expand(replacement) + message[match.end() :], None
        record.levelno, record.levelname = logging.INFO, "INFO"
        return logger.isEnabledFor(logging.INFO)

    logger = logging.getLogger(logger_name)
    logger.addFilter(correct)


@functools.cache
def apply_corrections() -> None:
    for row in CORRECTIONS:
        _correct(*row)
    # vLLM tries the chat template even where it was told to load no tokenizer.
    logging.getLogger("vllm.renderers.base").addFilter(
        lambda record: not (record.exc_info and "skip_tokenizer_init" in str(record.exc_info[1]))
    )


def _not_about_absent_torchcodec(record: logging.LogRecord) -> bool:
    error = record.exc_info[1] if record.exc_info else None
    return not (isinstance(error, ModuleNotFoundError) and error.name == "torchcodec")


def silence_absent_torchcodec() -> None:
    """Drops the traceback that vLLM logs at every start without torchcodec, which is optional."""
    logging.getLogger("vllm.utils.import_utils").addFilter(_not_about_absent_torchcodec)


def silence_our_scheduler() -> None:
    """Drops the warning that vLLM gives for any scheduler class but its own."""
    _correct("vllm.config.scheduler", r"Using custom scheduler class .*vllm_arc\.scheduler", None)


def silence_replaced_kernels() -> None:
    """Drops vLLM's claim that Triton or CUDA serves the gated delta layers, as our kernels do."""
    _correct(
        "vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn",
        ".*GDN (prefill|spec decode) kernel",
        None,
    )


def silence_pageable_memory() -> None:
    """Drops the warning that copies to the device are slow, for a device that needs no copies."""
    _correct("vllm.v1.worker.gpu.buffer_utils", "Pinned host memory is not available", None)
