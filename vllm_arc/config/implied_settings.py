"""Settings that vLLM reads from a config, but that Transformers' class for it does not write.

A vendor's config.json has them. That of a model which was made with Transformers' class lacks them,
because Transformers' code has the value built in or derives it. vLLM would fail without them, or
take a default that is wrong for the model.
"""

from collections.abc import Callable
from typing import Any


def _dense_layers(config: Any) -> dict[str, int]:
    return {"first_k_dense_replace": config.mlp_layer_types.count("dense")}


# By model_type, the values with which Transformers computes.
_IMPLIED: dict[str, Callable[[Any], dict[str, Any]]] = {
    "afmoe": lambda _: {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "deepseek_v3": lambda _: {"scoring_func": "sigmoid", "topk_method": "noaux_tc"},
    "glm4_moe": lambda config: {"head_dim": config.hidden_size // config.num_attention_heads},
    "glm4_moe_lite": _dense_layers,
    "hy_v3": lambda config: {
        "expert_hidden_dim": config.moe_intermediate_size,
        "route_norm": True,
        "qk_norm": True,
        **_dense_layers(config),
    },
    "lfm2": lambda config: {"block_dim": config.hidden_size, "conv_dim": config.hidden_size},
    "longcat_flash": lambda _: {
        "mla_scale_q_lora": True,
        "mla_scale_kv_lora": True,
        "zero_expert_type": "identity",
    },
    "minimax_m2": lambda config: {
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
        "rotary_dim": config.head_dim,
    },
}


def fill_in(text_config: Any) -> None:
    """Adds the settings that `text_config` lacks. Those that it has are kept."""
    is_from_transformers = type(text_config).__module__.startswith("transformers.models.")
    if is_from_transformers and (implied := _IMPLIED.get(text_config.model_type)):
        for name, value in implied(text_config).items():
            if not hasattr(text_config, name):
                setattr(text_config, name, value)
