"""Chooses the attention backend of a layer."""

from vllm.triton_utils import HAS_TRITON
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.selector import AttentionSelectorConfig

from vllm_arc.attention.backend import ArcAttentionBackend
from vllm_arc.device import current_device
from vllm_arc.ops.attention import HEAD_SIZES, PAGE_MULTIPLE


def backend_path(selected: AttentionBackendEnum | None, layer: AttentionSelectorConfig) -> str:
    """Returns the backend's import path, or raises ValueError if it cannot serve the layer."""
    if selected == AttentionBackendEnum.TRITON_ATTN:
        if not (HAS_TRITON and current_device().is_gpu):
            raise ValueError(
                "--attention-backend TRITON_ATTN needs a GPU and a Triton that supports it. Leave "
                "the option out to use vllm-arc's attention."
            )
        return selected.get_path()
    if selected not in (None, AttentionBackendEnum.CUSTOM):
        raise ValueError(
            f"vllm-arc does not serve --attention-backend {selected.name}. Leave the option out, "
            "or use TRITON_ATTN."
        )
    if reasons := ArcAttentionBackend.validate_configuration(
        device_capability=None, **layer._asdict()
    ):
        raise ValueError(
            f"vllm-arc's attention cannot serve this model: {'; '.join(reasons)} (head size "
            f"{layer.head_size}, block size {layer.block_size}). It takes head sizes from "
            f"{HEAD_SIZES[0]} to {HEAD_SIZES[-1]} in steps of {HEAD_SIZES.step}, and block sizes "
            f"in steps of {PAGE_MULTIPLE}. Where Triton works, "
            "--attention-backend TRITON_ATTN covers more."
        )
    return f"{ArcAttentionBackend.__module__}.{ArcAttentionBackend.__qualname__}"
