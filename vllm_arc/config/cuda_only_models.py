"""Refuses, by name, the architectures whose code in vLLM fails without CUDA or Triton."""

import contextlib
import logging
import re
import traceback
from collections.abc import Iterator, Sequence

# Each architecture, with the kernels that it needs. These would fail only once their layers are
# being made, so they are listed in order to be refused early.
NEED_CUDA = {
    "BeamForCausalLM": "Triton's norms",
    "DeepseekV4ForCausalLM": "kernels for compressed sparse attention",
    "FlintForCausalLM": "FlashInfer",
    "HYV4ForCausalLM": "kernels for sparse latent attention",
    "InklingForCausalLM": "FlashAttention 4",
    "InklingForConditionalGeneration": "FlashAttention 4",
    "MiMoV2FlashForCausalLM": "kernels for values that are narrower than keys",
    "MiMoV2ForCausalLM": "kernels for values that are narrower than keys",
}
# vLLM's own code for these is not served, but Transformers' is. Longcat has experts that compute
# nothing, which vLLM leaves to a Triton kernel.
THROUGH_TRANSFORMERS = {"FlintForCausalLM", "LongcatFlashForCausalLM"}
_CUDA_ONLY = re.compile(
    r"cuda|nvidia|triton|flashinfer|flash_attn|active drivers|_OpNamespace|vllm\._\w*C\b"
    # Where Triton is off, vLLM leaves its kernels as plain functions, which take no grid.
    r"|'function' object is not subscriptable",
    re.I,
)


def refuse(architectures: Sequence[str], cause: str) -> ValueError:
    """Returns the error that refuses `architectures` because of `cause`."""
    return ValueError(
        f"vllm-arc does not serve {', '.join(architectures)}: {cause}. "
        "Use one of the architectures in docs/manual/models.md."
    )


def _one_line(error: BaseException) -> str:
    """Returns the last line of an error, which may quote a child process's whole traceback."""
    return "".join(traceback.format_exception_only(error)).strip().splitlines()[-1][:200]


@contextlib.contextmanager
def refusing_what_cannot_be_imported() -> Iterator[None]:
    """Turns vLLM's failure to import a model's module into a refusal that gives the cause.

    vLLM logs the cause as a traceback, and raises only that the model "failed to be inspected".
    """
    causes: dict[str, str] = {}

    def keep_the_cause(record: logging.LogRecord) -> bool:
        error = record.exc_info[1] if record.exc_info else None
        if error is None or "inspecting model architecture" not in str(record.msg):
            return True
        causes[record.getMessage().split("'")[1]] = _one_line(error)
        return logger.isEnabledFor(logging.DEBUG)

    logger = logging.getLogger("vllm.model_executor.models.registry")
    logger.addFilter(keep_the_cause)
    try:
        yield
    except ValueError as error:
        if "failed to be inspected" not in str(error):
            raise
        names = list(causes) or re.findall(r"'(\w+)'", str(error).partition(" failed")[0])
        detail = "".join(f" ({cause})" for cause in causes.values())
        raise refuse(names, f"vLLM's code for it cannot be imported here{detail}") from None
    finally:
        logger.removeFilter(keep_the_cause)


@contextlib.contextmanager
def refusing_what_needs_cuda(architectures: Sequence[str], on_nvidia: bool) -> Iterator[None]:
    """Turns an error from CUDA or Triton code into a refusal, while a model is made or first run.

    `on_nvidia` says that the device has CUDA, so an error that names CUDA is a real failure.
    """
    try:
        yield
    except (AssertionError, AttributeError, ImportError, RuntimeError, TypeError) as error:
        frames = traceback.extract_tb(error.__traceback__)
        in_triton = any("/triton/" in frame.filename for frame in frames)
        named = _CUDA_ONLY.search(str(error)) and (isinstance(error, ImportError) or not on_nvidia)
        if not (in_triton or named):
            raise
        cause = f"vLLM's code for it needs CUDA or Triton ({_one_line(error)})"
        raise refuse(architectures, cause) from error
