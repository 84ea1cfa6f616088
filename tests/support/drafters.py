"""Tiny random drafters of each method, as checkpoints and as references in float32.

A reference's `scores(target, tokens, drafts)` returns [len(drafts), vocabulary]: the logits of each
draft after `tokens`, given the drafts before it. It keeps no cache and knows nothing of steps.
"""

from typing import NamedTuple

import torch
import transformers
from safetensors.torch import save_file
from torch import nn
from transformers.models.llama import modeling_llama as llama
from transformers.models.muse_glimmer_assistant.modeling_muse_glimmer_assistant import (
    MuseGlimmerAssistantModel,
)

from tests.support.drafts import add_head
from tests.support.engines import SIZES, VOCABULARY, random_model, tiny_config, tiny_model

TAPPED = [0, 1]  # the target's layers whose outputs DFlash reads
MASK = 500
DENSE_GEMMA = {"enable_moe_block": False, "num_experts": None, "top_k_experts": None}


class Target(NamedTuple):
    """What the target model computes for a whole reply. It is causal, so a prefix is a slice."""

    model: nn.Module
    logits: torch.Tensor  # [tokens, vocabulary]
    states: list  # [tokens, hidden] before each layer, and then after the final norm
    shared_kv: dict | None  # Gemma 4's last keys and values of each kind of layer

    @classmethod
    def of(cls, model, tokens):
        more = {"return_shared_kv_states": True} if "gemma4" in model.config.model_type else {}
        out = model(torch.tensor([tokens]), output_hidden_states=True, use_cache=False, **more)
        states = [state[0] for state in out.hidden_states]
        return cls(model, out.logits[0], states, out.get("shared_kv_states"))

    def embed(self, tokens):
        return self.model.get_input_embeddings()(torch.tensor(tokens))

    def joined(self, layers, length):
        return torch.cat([self.states[layer][:length] for layer in layers], -1)


def _randomize(module):
    torch.manual_seed(2)
    for name, parameter in module.named_parameters():
        noise = torch.randn_like(parameter)
        values = 1 + 0.2 * noise if "norm" in name else noise * 1.2 / parameter.shape[-1] ** 0.5
        parameter.data = values.bfloat16().half().float()


def _save(directory, config, architecture, tensors):
    config.architectures = [architecture]
    config.save_pretrained(directory)
    save_file({n: t.contiguous() for n, t in tensors.items()}, directory / "model.safetensors")


def _mask(queries, keys, causal=True, window=None):
    """The additive mask of the last `queries` of `keys` positions."""
    distance = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    hidden = (distance < 0) & causal | (distance.abs() >= (window or keys))
    return torch.zeros(1, 1, queries, keys).masked_fill(hidden, -torch.inf)


def _is_among_the_best(ranks, count, own, error=0.04):
    """Marks the `count` best of `ranks` [rows, n]. Rounding decides a near tie for the last place,
    so one that is in such a tie counts only if it is the row's `own`, which the engine chose."""
    last, next_best = ranks.topk(count + 1).values[:, -2:, None].unbind(1)
    is_own = torch.arange(ranks.shape[1]) == torch.as_tensor(own)[:, None]
    return (ranks >= next_best + error) | is_own & (ranks >= last - error)


class Mtp:
    method = "mtp"

    def __init__(self, model, directory):
        self._head, self.directory = add_head(model, directory), directory

    def scores(self, target, tokens, drafts):
        return torch.stack(self._head.draft(target.model, tokens, len(drafts), drafts))


class DraftModel:
    method = "draft_model"

    def __init__(self, model, directory):
        self.directory = directory / "drafter"
        self.model = tiny_model("qwen3", self.directory, hidden_size=128, intermediate_size=256)

    def scores(self, target, tokens, drafts):
        return self.model(torch.tensor([tokens + drafts[:-1]])).logits[0, -len(drafts) :]


class Eagle3(nn.Module):
    """One Llama layer, which attends over each token's embedding beside the features of the token
    before it. The features are three of the target's hidden states, and then its own outputs. Its
    head covers a part of the vocabulary."""

    method = "eagle3"
    LAYERS = (0, 1, 2)

    def __init__(self, model, directory):
        super().__init__()
        size, self.directory = model.config.hidden_size, directory / "drafter"
        config = tiny_config("llama", hidden_size=size, num_attention_heads=4, num_hidden_layers=1)
        config._attn_implementation = "eager"
        self.midlayer = layer = llama.LlamaDecoderLayer(config, 0)
        for name in ("q_proj", "k_proj", "v_proj"):
            width = getattr(layer.self_attn, name).out_features
            setattr(layer.self_attn, name, nn.Linear(2 * size, width, bias=False))
        layer.hidden_norm, self.norm = llama.LlamaRMSNorm(size), llama.LlamaRMSNorm(size)
        self.fc = nn.Linear(3 * size, size, bias=False)
        self.lm_head = nn.Linear(size, 320, bias=False)
        self.rope = llama.LlamaRotaryEmbedding(config)
        _randomize(self)
        self.known = torch.randperm(VOCABULARY)[:320].sort().values
        config.draft_vocab_size = len(self.known)
        config.eagle_aux_hidden_state_layer_ids = list(self.LAYERS)
        maps = {
            "d2t": self.known - torch.arange(len(self.known)),
            "t2d": torch.isin(torch.arange(VOCABULARY), self.known),
        }
        _save(self.directory, config, "LlamaForCausalLMEagle3", self.state_dict() | maps)

    def scores(self, target, tokens, drafts):
        layer, features = self.midlayer, self.fc(target.joined(self.LAYERS, len(tokens) - 1))
        for step in range(len(drafts)):
            embedded, length = target.embed(tokens[1:] + drafts[:step]), len(features)
            x = torch.cat([layer.input_layernorm(embedded), layer.hidden_norm(features)], -1)[None]
            angles = self.rope(x, torch.arange(length)[None])
            last = features[-1] + layer.self_attn(x, angles, _mask(length, length))[0][0, -1]
            last = last + layer.mlp(layer.post_attention_layernorm(last))
            features = torch.cat([features, last[None]])
        scores = torch.full((len(drafts), VOCABULARY), -torch.inf)
        scores[:, self.known] = self.lm_head(self.norm(features[-len(drafts) :]))
        return scores


class DFlash(nn.Module):
    """Transformers' DFlash layers. A block of the newest token and masks attends to itself, and to
    a projection of the target's hidden states. A sliding layer is causal, and a full one is not."""

    method, architecture = "dflash", "DFlashDraftModel"
    KINDS, WINDOW = ("sliding_attention", "full_attention"), 40

    def __init__(self, model, directory, **settings):
        super().__init__()
        self.directory, kinds = directory / "drafter", list(self.KINDS)
        sizes = SIZES | {"hidden_size": model.config.hidden_size, "num_attention_heads": 4}
        sizes |= {"layer_types": kinds, "sliding_window": self.WINDOW, "rms_norm_eps": 1e-6}
        sizes["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4}
        config = transformers.MuseGlimmerAssistantConfig(target_layer_ids=TAPPED, **sizes)
        config._attn_implementation = "eager"
        self.body = MuseGlimmerAssistantModel(config).eval()
        self.extend(config.hidden_size)
        _randomize(self)
        names = {"encoder.fc": "fc", "encoder.output_norm_enc": "hidden_norm"}
        tensors = {}
        for name, tensor in self.body.state_dict().items():
            module, _, leaf = name.rpartition(".")
            tensors[f"{names.get(module, module)}.{leaf}"] = tensor
        settings |= {"mask_token_id": MASK, "target_layer_ids": TAPPED}
        stored = transformers.Qwen3Config(use_sliding_window=True, dflash_config=settings, **sizes)
        _save(self.directory, stored, self.architecture, tensors)

    def extend(self, size):
        pass

    def branch(self, layer, name, function, x):
        return function(x)

    def outputs(self, target, tokens, count):
        body, length = self.body, len(tokens) + count
        context = body.encoder(target.joined([layer + 1 for layer in TAPPED], len(tokens) - 1))
        x = target.embed([tokens[-1], *[MASK] * count])
        angles = body.rotary_emb(x, torch.arange(length)[None])
        for layer in body.layers:
            sliding = layer.self_attn.is_sliding
            mask = _mask(len(x), length, sliding, self.WINDOW if sliding else None)

            def attend(x, layer=layer, mask=mask):
                return layer.self_attn(x[None], context[None], angles, mask)[0][0]

            x = x + self.branch(layer, "attention_conv", attend, layer.input_layernorm(x))
            x = x + self.branch(layer, "mlp_conv", layer.mlp, layer.post_attention_layernorm(x))
        return body.norm(x)[1:]

    def scores(self, target, tokens, drafts):
        return target.model.lm_head(self.outputs(target, tokens, len(drafts)))


class FullDFlash(DFlash):
    KINDS = "full_attention", "full_attention"


class DFlash2(DFlash):
    """DFlash with a short convolution before and after each branch. Each draft is one of its
    position's likeliest tokens, whose logits gain a term that depends on the draft before."""

    architecture = "DFlash2DraftModel"
    TAPS, GROUP, RANK, CANDIDATES = 2, 16, 24, 6

    def __init__(self, model, directory):
        sizes = {"conv_kernel_size": self.TAPS, "conv_group_size": self.GROUP}
        sizes |= {"selector_rank": self.RANK, "selector_top_k": self.CANDIDATES}
        super().__init__(model, directory, **sizes)

    def extend(self, size):
        for layer in self.body.layers:
            for name in ("attention_conv", "mlp_conv"):
                layer.add_module(name, conv := nn.Module())
                conv.base_kernel = nn.Parameter(torch.empty(2, self.TAPS, size))
                terms = 2 * self.TAPS * size // self.GROUP
                conv.kernel_projection = nn.Linear(size, terms, bias=False)
        self.body.candidate_selector = selector = nn.Module()
        selector.predecessor_codebook = nn.Parameter(torch.empty(VOCABULARY, self.RANK))
        selector.successor_codebook = nn.Parameter(torch.empty(VOCABULARY, self.RANK))
        selector.hidden_projection = nn.Linear(size, self.RANK, bias=False)

    def branch(self, layer, name, function, x):
        conv = getattr(layer, name)
        terms = conv.kernel_projection(x).view(len(x), 2, self.TAPS, -1)
        weights = conv.base_kernel + terms.repeat_interleave(self.GROUP, -1)

        def convolve(x, side):
            taps = [range(min(self.TAPS, t + 1)) for t in range(len(x))]
            rows = [sum(weights[t, side, i] * x[t - i] for i in own) for t, own in enumerate(taps)]
            return torch.stack(rows)

        return convolve(function(convolve(x, 0)), 1)

    def scores(self, target, tokens, drafts):
        selector, hidden = self.body.candidate_selector, self.outputs(target, tokens, len(drafts))
        logits = target.model.lm_head(hidden)
        earlier = selector.predecessor_codebook[[tokens[-1], *drafts[:-1]]]
        terms = (earlier * selector.hidden_projection(hidden)) @ selector.successor_codebook.T
        is_candidate = _is_among_the_best(logits, self.CANDIDATES, drafts)
        return (logits + terms).where(is_candidate, -torch.inf)


class Gemma4Assistant:
    """Transformers' assistant. It reads the target's keys and values, and all its drafts are made
    at the position of the last of those."""

    method = "mtp"

    def __init__(self, model, directory, **options):
        sizes = {"hidden_size": 128, "vocab_size_per_layer_input": 0, **DENSE_GEMMA}
        sizes["vocab_size"] = model.config.vocab_size
        config = transformers.Gemma4AssistantConfig(
            text_config=tiny_config("gemma4", num_kv_shared_layers=2, **sizes),
            backbone_hidden_size=model.config.hidden_size,
            **options,
        )
        self.directory = directory / "drafter"
        self.model = random_model(config, self.directory)
        _randomize(self.model)
        if self.model.masked_embedding:
            self.model.masked_embedding.token_ordering.copy_(torch.randperm(VOCABULARY))
        # Gemma leaves its attention scores unscaled, which with these weights amplifies rounding.
        for own, path in ((model, directory), (self.model, self.directory)):
            for layer in own.model.layers:
                layer.self_attn.q_norm.weight.data /= 8
            own.save_pretrained(path)

    def scores(self, target, tokens, drafts):
        known, outputs = len(tokens) - 1, []
        first = {"full_attention": 0}
        first["sliding_attention"] = max(known - target.model.config.sliding_window, 0)
        shared = {
            kind: tuple(x[:, :, first[kind] : known] for x in both)
            for kind, both in target.shared_kv.items()
        }
        hidden = target.states[-1][known - 1]
        for token in [tokens[-1], *drafts[:-1]]:
            out = self.model(
                inputs_embeds=torch.cat([target.embed(token), hidden])[None, None],
                position_ids=torch.tensor([[known - 1]]),
                shared_kv_states=shared,
                output_hidden_states=True,
            )
            hidden = out.last_hidden_state[0, 0]
            outputs.append(out.hidden_states[-1][0, 0])
        outputs, head = torch.stack(outputs), self.model.masked_embedding
        if head is None:
            return self.model.lm_head(outputs)
        # Only the tokens of the clusters with the best centroids are candidates.
        clusters = head.token_ordering.argsort() // head.vocab_size_per_centroid
        count = head.centroid_intermediate_top_k
        is_chosen = _is_among_the_best(head.centroids(outputs), count, clusters[drafts], 0.1)
        return self.model.lm_head(outputs).where(is_chosen[:, clusters], -torch.inf)
