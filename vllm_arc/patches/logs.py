"""Filters out the lines of vLLM's log that would mislead a user of vllm-arc."""

import logging


def _not_about_absent_torchcodec(record: logging.LogRecord) -> bool:
    error = record.exc_info[1] if record.exc_info else None
    return not (isinstance(error, ModuleNotFoundError) and error.name == "torchcodec")


def silence_absent_torchcodec() -> None:
    """Drops the traceback that vLLM logs at every start without torchcodec, which is optional."""
    logging.getLogger("vllm.utils.import_utils").addFilter(_not_about_absent_torchcodec)


def _silence(logger_name: str, words: str) -> None:
    logging.getLogger(logger_name).addFilter(lambda record: words not in record.getMessage())


def silence_our_scheduler() -> None:
    """Drops the warning that vLLM gives for any scheduler class but its own."""
    _silence("vllm.config.scheduler", "vllm_arc.scheduler")


def silence_replaced_kernels() -> None:
    """Drops vLLM's claim that Triton serves the gated delta layers, whose kernels we replace."""
    _silence("vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn", "GDN prefill kernel")
