"""The methods that vllm-arc replaces on the layers of a loaded model, and what each stands for.

vLLM's `register_oot` matches exact class names, so it misses the subclasses that the Transformers
backend and the scaled rotary embeddings use. Rebinding reaches an instance of any class. The price
is that vLLM's method no longer runs: what a new vLLM adds to it is skipped without an error. So
each rebinding names the methods that it re-implements, and those are the ones to read again when
vLLM changes.
"""

from enum import Enum, unique

_LAYERS = "vllm.model_executor.layers"
_MODELS = "vllm.model_executor.models"
_ROPE = f"{_LAYERS}.rotary_embedding"
_GATED_DELTA = f"{_LAYERS}.mamba.gdn.qwen_gdn_linear_attn.QwenGatedDeltaNetAttention"
_SHORT_CONV = f"{_LAYERS}.mamba.short_conv.ShortConv"
_MAMBA = f"{_LAYERS}.mamba.mamba_mixer2"


@unique
class Rebinding(Enum):
    """A member is the attribute that is set, then the dotted names of what it re-implements.

    A member that names nothing wraps the original, which still does the work.
    """

    ATTENTION = "forward", f"{_LAYERS}.attention.attention.Attention.forward"
    GATED_DELTA = "forward", f"{_GATED_DELTA}.forward", f"{_GATED_DELTA}.forward_cuda"
    MAMBA = (
        "forward",
        f"{_MAMBA}.MambaMixer2.forward",
        f"{_MAMBA}.MambaMixer2.conv_ssm_forward",
        f"{_MAMBA}.Mixer2RMSNormGated.forward_native",
    )
    MAMBA_CHECKPOINTS = (
        "get_cache_checkpoint_alignment",
        f"{_MAMBA}.MambaMixer2.get_cache_checkpoint_alignment",
    )
    SHORT_CONV = "forward", f"{_SHORT_CONV}.forward", f"{_SHORT_CONV}.forward_cuda"
    SHORT_CONV_CHECKPOINTS = (
        "get_cache_checkpoint_alignment",
        f"{_SHORT_CONV}.get_cache_checkpoint_alignment",
    )
    RECURRENT_BACKEND = "get_attn_backend", f"{_LAYERS}.mamba.abstract.MambaBase.get_attn_backend"
    VISION_ATTENTION = "forward", f"{_MODELS}.qwen2_5_vl.Qwen2_5_VisionAttention.forward"
    TOWER_ATTENTION = (
        "_forward_method",
        f"{_LAYERS}.attention.mm_encoder_attention.MMEncoderAttention._forward_sdpa",
    )
    TOWER_ROPE = "_forward_method", f"{_ROPE}.common.ApplyRotaryEmb.forward_static"
    MOE = "forward", f"{_LAYERS}.fused_moe.runner.moe_runner.MoERunner.forward"
    TRANSFORMERS_MOE = "forward", f"{_MODELS}.transformers.moe.TransformersMoERunner.forward"
    EMBEDDING = "forward", f"{_LAYERS}.vocab_parallel_embedding.VocabParallelEmbedding.forward"
    # Set on the quant_method of an embedding that keeps vLLM's forward.
    EMBEDDING_METHOD = (
        "embedding",
        f"{_LAYERS}.vocab_parallel_embedding.UnquantizedEmbeddingMethod.embedding",
    )
    LINEAR = (
        "forward",
        f"{_LAYERS}.linear.ReplicatedLinear.forward",
        f"{_LAYERS}.linear.ColumnParallelLinear.forward",
        f"{_LAYERS}.linear.RowParallelLinear.forward",
        f"{_LAYERS}.fused_moe.router.gate_linear.GateLinear.forward",
    )
    LINEAR_METHOD = (
        "quant_method",
        f"{_LAYERS}.linear.UnquantizedLinearMethod.apply",
        f"{_LAYERS}.vocab_parallel_embedding.UnquantizedEmbeddingMethod.apply",
    )
    # Set on the quant_method of a linear layer that keeps vLLM's forward.
    LINEAR_APPLY = "apply", f"{_LAYERS}.linear.UnquantizedLinearMethod.apply"

    # CustomOp.forward calls `_forward_method`, and `forward_native` is such a layer's definition.
    RMS_NORM = (
        "_forward_method",
        f"{_LAYERS}.layernorm.RMSNorm.forward_native",
        f"{_LAYERS}.layernorm.GemmaRMSNorm.forward_native",
    )
    GATED_ACTIVATION = (
        "_forward_method",
        f"{_LAYERS}.activation.SiluAndMul.forward_native",
        f"{_LAYERS}.activation.GeluAndMul.forward_native",
    )
    RELU_SQUARED = "_forward_method", f"{_LAYERS}.activation.ReLUSquaredActivation.forward_native"
    ROPE = (
        "_forward_method",
        f"{_ROPE}.base.RotaryEmbedding.forward_native",
        f"{_ROPE}.deepseek_scaling_rope.DeepseekScalingRotaryEmbedding.forward_native",
        f"{_ROPE}.mrope.MRotaryEmbedding.forward_native",
    )
    LONG_ROPE = (
        "forward",
        f"{_ROPE}.phi3_long_rope_scaled_rope.Phi3LongRoPEScaledRotaryEmbedding.forward",
    )

    DFLASH_CONTEXT = (
        "precompute_and_store_context_kv",
        f"{_MODELS}.qwen3_dflash.DFlashQwen3Model.precompute_and_store_context_kv",
    )
    GLM_MTP = "forward", f"{_MODELS}.glm4_moe_lite_mtp.Glm4MoeLiteMultiTokenPredictorLayer.forward"
    DFLASH_CONVOLUTION = "_convolve", f"{_MODELS}.qwen3_dflash2.DFlashGroupedConv._convolve"
    DFLASH_SELECTOR = "forward", f"{_MODELS}.qwen3_dflash2.CandidateSelector.forward"

    # Set on the tensor parallel group.
    ALL_REDUCE = "all_reduce", "vllm.distributed.parallel_state.GroupCoordinator.all_reduce"
    ALL_GATHER = "all_gather", "vllm.distributed.parallel_state.GroupCoordinator.all_gather"

    # Set on an MLP of Transformers, whose forward a trial has shown to compute what this one does.
    TRANSFORMERS_MLP = "forward", f"{_MODELS}.llama.LlamaMLP.forward"
    BIASED_LOGITS = "compute_logits", f"{_MODELS}.phimoe.PhiMoEForCausalLM.compute_logits"
    PER_LAYER_EMBEDDINGS = "forward", f"{_MODELS}.gemma3n.Gemma3nForCausalLM.forward"

    LORA_LINEAR = ("apply",)
    LORA_EMBEDDING = ("forward",)

    def __init__(self, attribute: str, *reimplements: str) -> None:
        self.attribute = attribute
        self.reimplements = reimplements

    def install(self, owner: object, replacement: object) -> None:
        """Sets the attribute on the instance `owner`. A function is called without a `self`."""
        setattr(owner, self.attribute, replacement)
