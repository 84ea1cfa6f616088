"""Shrinks any architecture's default configuration, and gives the model random weights."""

import copy
import dataclasses

import torch

from tests.support.engines import VOCABULARY, random_prompts
from tests.sweep.particulars import PARTICULARS

HIDDEN, HEAD = 256, 64
MOST_LAYERS = 8
# With this spread, a projection keeps the size of its input, and attention scores are about one.
WEIGHT_SPREAD = 0.07
LEAST_SPREAD = 0.5  # of the logits

# Each value, with the names that Transformers' configurations give to the setting.
_SIZES = (
    (VOCABULARY, "vocab_size vocab_size_per_layer_input"),
    (HIDDEN, "hidden_size n_embd"),
    (384, "intermediate_size intermediate_size_mlp ffn_dim"),
    (512, "max_position_embeddings n_positions"),
    (HIDDEN // HEAD, "num_attention_heads n_head"),
    (2, "num_key_value_heads"),
    (HEAD, "head_dim"),
    (96, "moe_intermediate_size expert_ffn_hidden_size"),
    (128, "shared_expert_intermediate_size moe_shared_expert_intermediate_size"),
    (128, "shared_intermediate_size"),
    (48, "qk_nope_head_dim"),
    (32, "qk_rope_head_dim rotary_dim"),
    (96, "kv_lora_rank"),
    (32, "linear_key_head_dim linear_value_head_dim"),
    (2, "linear_num_key_heads"),
    (4, "linear_num_value_heads"),
    (16, "mamba_n_heads mamba_num_heads num_heads"),
    (32, "mamba_head_dim"),
    (64, "mamba_d_state ssm_state_size state_size"),
    (32, "mamba_chunk_size chunk_size"),
    (1, "bos_token_id"),
    (2, "eos_token_id"),
    (0, "pad_token_id"),
)
# These keep a default that turns the mechanism off. Otherwise a short prompt must exercise it.
_IF_IN_USE = (
    (8, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (384, "ffn_hidden_size"),
    (24, "sliding_window sliding_window_size"),
    (48, "local_attention query_pre_attn_scalar v_head_dim"),
    (32, "floor_scale hidden_size_per_layer_input"),
    (64, "q_lora_rank attention_chunk_size"),
    (2, "sliding_window_pattern global_attn_every_n_layers no_rope_layer_interval"),
    (1, "first_k_dense_replace num_dense_layers"),
    (3.0, "final_logit_softcapping attn_logit_softcapping"),
    # A factor of one would not show if it were left out.
    (0.75, "logit_scale logits_scaling residual_multiplier lm_head_multiplier"),
    (1.5, "embedding_multiplier route_scale routed_scaling_factor moe_routed_scaling_factor"),
    (0.1, "attention_multiplier"),
)
# These are at most so large: one expert or one group is a mechanism of its own.
_AT_MOST = (
    (2, "num_experts_per_tok moe_k moe_topk topk_group n_groups"),
    (4, "n_group"),
)


def _by_name(table, defaults):
    return {name: value for value, names in table for name in names.split() if name in defaults}


def _settings(full):
    """Returns the sizes that replace those of the default configuration `full`."""
    defaults = {field.name: field.default for field in dataclasses.fields(full)}
    settings = _by_name(_SIZES, defaults)
    settings |= {n: v for n, v in _by_name(_IF_IN_USE, defaults).items() if defaults[n]}
    settings |= {n: min(v, defaults[n] or v) for n, v in _by_name(_AT_MOST, defaults).items()}
    if "kv_lora_rank" in defaults:  # latent attention has no groups, and derives its head size
        settings |= {"num_key_value_heads": HIDDEN // HEAD, "v_head_dim": 48}
        if "head_dim" in settings:
            settings["head_dim"] = settings["qk_rope_head_dim"]
    return settings


def _kinds_of_layer(config):
    """Returns each value that a setting with one entry for each layer takes."""
    layers = config.num_hidden_layers
    lists = {n: v for n, v in vars(config).items() if isinstance(v, list) and len(v) == layers}
    return {(name, value) for name in lists for value in lists[name] if isinstance(value, str)}


def tiny_config(kind, architecture):
    """Returns a configuration with the fewest layers that include every kind in the default one."""
    full = kind.config_class()
    settings = _settings(full) | PARTICULARS.get(architecture, {})
    for layers in range(2, MOST_LAYERS + 1):
        config = kind.config_class(**{"num_hidden_layers": layers} | copy.deepcopy(settings))
        if "num_hidden_layers" in settings or _kinds_of_layer(config) >= _kinds_of_layer(full):
            return config
    raise ValueError(f"{MOST_LAYERS} layers do not include each kind")


@torch.no_grad()
def random_model(kind, config):
    """Returns the model in float32, with values that are exact in both 16-bit types.

    Transformers' own weights are so small that a layer hardly changes the result, and it starts
    norms at one and biases at zero, where leaving them out changes nothing.
    """
    torch.manual_seed(0)
    model = kind._from_config(config, attn_implementation="eager", dtype=torch.float32)
    learned = dict(model.named_parameters())
    for name, tensor in model.state_dict(keep_vars=True).items():
        if name.endswith("A_log"):  # from a long memory to none
            tensor.copy_(torch.linspace(-6, 0, tensor.numel()).view_as(tensor))
        elif "conv" in name and tensor.dim() == 3:
            tensor.normal_(0, 0.5)
        elif name in learned and tensor.dim() > 1 and "norm" not in name:
            tensor.normal_(0, WEIGHT_SPREAD)
        elif name in learned or name.endswith(("bias", "scalar")):
            # A scale that starts at a constant varies in proportion, whatever its unit is.
            first, is_constant = float(tensor.flatten()[0]), tensor.min() == tensor.max()
            tensor += 0.2 * torch.randn_like(tensor) * (first if first and is_constant else 1)
        if tensor.is_floating_point():
            tensor.copy_(tensor.bfloat16().half())
    _sharpen(model.eval())
    return model


def _sharpen(model):
    """Scales the LM head up until the logits vary so much that an error in a layer shows."""
    tokens, head = torch.tensor(random_prompts(32)), model.get_output_embeddings().weight
    for _ in range(8):
        if (spread := model(tokens, use_cache=False).logits.std(-1).mean()) >= LEAST_SPREAD:
            return
        head *= 2
    raise ValueError(f"its logits vary by only {spread:.2f}")
