"""Moves an untied embedding table to host memory when that decides whether a model fits.

A step reads only its own tokens' rows of the table, so the move costs next to no time.
"""

from dataclasses import replace

from vllm.config import VllmConfig
from vllm.logger import init_logger

from vllm_arc.config.memory_footprint import Footprint
from vllm_arc.quantization.host_weights import EMBEDDING

logger = init_logger(f"vllm.{__name__}")


def fitted(needs: Footprint, memory: float, length: int) -> Footprint:
    """Returns `needs`, with the table on the host if `length` tokens fit in `memory` only so."""
    moved = needs.with_embedding_on_host()
    fits_already = needs.longest_within(memory, length) == length
    return needs if fits_already or moved.weight_bytes + moved.kv_bytes(length) > memory else moved


def move_embedding_if_it_decides(
    config: VllmConfig, needs: Footprint, memory: float, length: int
) -> Footprint:
    """Returns fitted(), and changes `config` to match, as if the user had named the table."""
    result, settings = fitted(needs, memory, length), config.offload_config.uva
    if result != needs:
        gib = needs.embedding_bytes / 2**30
        config.offload_config.uva = replace(
            settings,
            cpu_offload_gb=settings.cpu_offload_gb + gib,
            cpu_offload_params={*settings.cpu_offload_params, EMBEDDING},
        )
        logger.info(
            "The embedding table (%.2f GiB) goes to host RAM, because the model would not fit on "
            "the card with it. A step reads only a few of its rows.",
            gib,
        )
    return result
