"""Each operation in plain torch and in float32, as its specification and its test oracle.

A function takes the arguments of the operation of the same name, unless its docstring says
otherwise. The modules follow the kernel families in csrc/.
"""

from vllm_arc.ops.reference.attention import (
    as_cached,
    hadamard,
    latent_attention,
    ragged_paged_attention,
    write_cache,
)
from vllm_arc.ops.reference.fused import (
    add_rms_norm,
    block_convolution,
    gated_activation,
    qk_norm_rope_kv_write,
    relu_squared,
    rms_norm,
    rotary,
    rotary_heads_first,
    score_edges,
)
from vllm_arc.ops.reference.gdn import gated_delta
from vllm_arc.ops.reference.gemm import (
    add_lora,
    dequantize,
    gather_columns,
    linear,
    quantize_rows,
    round_to_int4,
)
from vllm_arc.ops.reference.mamba import gated_norm, mamba2
from vllm_arc.ops.reference.moe import adapted_expert_mlp, expert_mlp, route
from vllm_arc.ops.reference.sampling import (
    draw,
    gumbel_noise,
    process_logits,
    top_k_top_p,
    top_logprobs,
)
from vllm_arc.ops.reference.short_conv import short_conv
from vllm_arc.ops.reference.staging import sum_of_ranks

__all__ = [
    "adapted_expert_mlp",
    "add_lora",
    "add_rms_norm",
    "as_cached",
    "block_convolution",
    "dequantize",
    "draw",
    "expert_mlp",
    "gated_activation",
    "gated_delta",
    "gated_norm",
    "gather_columns",
    "gumbel_noise",
    "hadamard",
    "latent_attention",
    "linear",
    "mamba2",
    "process_logits",
    "qk_norm_rope_kv_write",
    "quantize_rows",
    "ragged_paged_attention",
    "relu_squared",
    "rms_norm",
    "rotary",
    "rotary_heads_first",
    "round_to_int4",
    "route",
    "score_edges",
    "short_conv",
    "sum_of_ranks",
    "top_k_top_p",
    "top_logprobs",
    "write_cache",
]
