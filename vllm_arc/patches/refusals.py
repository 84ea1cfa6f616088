"""Tells a refusal, which the user can act on, from a bug, and words it.

Neither vLLM nor vllm-arc has a class for refusals, and callers of LLM() catch the types that are
raised today. So a refusal is known by its origin: a `raise` statement in code that checks the
user's input. An error that Python or torch raises in the same code is a bug.
"""

import dis
import errno
import re
from collections.abc import Iterator
from traceback import walk_tb
from typing import Any

import pydantic
import torch
from huggingface_hub import errors as hub

from vllm_arc.device.errors import DeviceError

# The modules of other packages that check options, configs and the names of files.
CHECKING_MODULES = (
    "vllm.config",
    "vllm.engine.arg_utils",
    "vllm.entrypoints.cli.serve",
    "vllm.entrypoints.common.cli_args",
    "vllm.model_executor.model_loader.default_loader",
    "vllm.model_executor.models.registry",
    "vllm.renderers.chat_utils.chat_template",
    "vllm.transformers_utils.config",
    "vllm.v1.core.kv_cache_planning",
    "transformers.configuration_utils",
    "transformers.dynamic_module_utils",
    "transformers.models.auto",
    "transformers.utils.hub",
    "huggingface_hub",
)
_PERMISSIONS = "Check its owner and its permissions."
_FULL_DISK = "Free some space, or move the models with HF_HOME."
_SYSTEM_ADVICE = {
    errno.EADDRINUSE: "Another program has the server's port. Stop it, or choose another --port.",
    errno.EADDRNOTAVAIL: "--host must be an address of this machine, such as 127.0.0.1.",
    errno.EACCES: _PERMISSIONS,
    errno.EROFS: _PERMISSIONS,
    errno.ENOSPC: _FULL_DISK,
    errno.EDQUOT: _FULL_DISK,
}
# vLLM and Transformers give the same advice for all of these. The more specific come first.
_HUB_ADVICE = {
    hub.GatedRepoError: "The model is gated. Accept its terms on Hugging Face, and set HF_TOKEN.",
    hub.RepositoryNotFoundError: (
        "There is no such directory, and no such model on Hugging Face. Check the name, and set "
        "HF_TOKEN if the model is private."
    ),
    hub.LocalEntryNotFoundError: (
        "It has not been downloaded, and Hugging Face cannot be reached. Check the network, "
        "HTTPS_PROXY and HF_HUB_OFFLINE."
    ),
}
# Rows of (the part of a message of vLLM's that does not help here, what replaces it).
REWORDINGS = (
    (
        " To allow overriding this maximum.*",
        " Lower --max-model-len, or leave it out. A longer context needs RoPE scaling, which "
        "--hf-overrides can set.",
    ),
    (" Supported architectures: .*", " docs/manual/models.md says which models are served."),
    (
        r"Please pass the argument `trust_remote_code=True`.*",
        "If you trust its authors, add --trust-remote-code.",
    ),
)


def _raised_in(error: BaseException) -> str:
    """Returns the module whose `raise` statement raised `error`, or "" if none did."""
    entry = error.__traceback__
    while entry and entry.tb_next:
        entry = entry.tb_next
    if entry and entry.tb_frame.f_code.co_code[entry.tb_lasti] == dis.opmap["RAISE_VARARGS"]:
        return entry.tb_frame.f_globals.get("__name__", "")
    return ""


def _within(module: str, *packages: str) -> bool:
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _of_a_field(problem: Any) -> str | None:
    """Words one of the problems that pydantic has found in a config."""
    if isinstance(cause := problem.get("ctx", {}).get("error"), BaseException):
        return message_of(cause)
    return f"{'.'.join(map(str, problem['loc']))} is {problem['input']!r}. {problem['msg']}."


def _of_another_package(error: BaseException) -> str:
    message = str(error.args[0] if isinstance(error, KeyError) and error.args else error).strip()
    if message.startswith("Failed to infer device type"):
        from vllm_arc.device import xpu

        return xpu.why_unusable() or message
    for kind, advice in _HUB_ADVICE.items():
        if any(isinstance(cause, kind) for cause in _causes(error)):
            return f"{message.splitlines()[0]}\n{advice}"
    for pattern, replacement in REWORDINGS:
        message = re.sub(pattern, replacement, message, flags=re.DOTALL)
    return message


def message_of(error: BaseException) -> str | None:
    """Returns what to tell the user if `error` is a refusal, and None if it may be a bug."""
    if isinstance(error, pydantic.ValidationError):
        messages = [_of_a_field(problem) for problem in error.errors()]
        return "\n".join(filter(None, messages)) if all(messages) else None
    if isinstance(error, DeviceError):
        return str(error)
    if isinstance(error, torch.OutOfMemoryError):
        return (
            f"{'. '.join(str(error).split('. ')[:2])}. Close other programs that use the card, or "
            "lower --gpu-memory-utilization or --max-num-batched-tokens. `vllm-arc fit MODEL` "
            "shows what fits."
        )
    if isinstance(error, OSError) and error.errno in _SYSTEM_ADVICE:
        return f"{error}. {_SYSTEM_ADVICE[error.errno]}"
    module = _raised_in(error)
    if _within(module, "vllm_arc"):
        # An op checks the tensors that our own code gives it.
        refuses = isinstance(error, ValueError) and not _within(module, "vllm_arc.ops")
        return str(error) if refuses else None
    if _within(module, *CHECKING_MODULES) and not isinstance(error, AssertionError):
        return _of_another_package(error)
    return None


def passed_through(error: BaseException, functions: tuple[str, ...]) -> bool:
    """Returns whether `error` came up through one of `functions`, named with or without a class."""
    codes = (frame.f_code for frame, _ in walk_tb(error.__traceback__))
    return any(code.co_qualname in functions or code.co_name in functions for code in codes)


def advise_on_the_kv_cache() -> None:
    """Replaces vLLM's advice for a cache that is too small, which names one flag in every case."""
    from vllm.v1.core import kv_cache_planning

    def advice(config: Any, after_warmup: bool = False) -> str:
        cache = config.cache_config
        if cache.num_gpu_blocks_override:
            ways = ["a larger --num-gpu-blocks-override"]
        elif cache.kv_cache_memory_bytes:
            ways = ["a larger --kv-cache-memory-bytes"]
        else:
            ways = ["a smaller --max-num-batched-tokens"]
            if cache.resolved_gpu_memory_utilization < 0.97:
                ways.append("--gpu-memory-utilization 0.97")
            if config.model_config.quantization is None:
                ways.append("--quantization sym_int4")
        if cache.cache_dtype == "auto" and not cache.num_gpu_blocks_override:
            ways.append("--kv-cache-dtype fp8")
        return f"For more room in the KV cache, try {', or '.join(ways)}."

    kv_cache_planning._more_kv_cache_memory_hint = advice
