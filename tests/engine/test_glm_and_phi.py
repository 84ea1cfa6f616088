"""GLM-4.7-Flash with its MTP layer, Phi-4 and Phi-4-mini, against Transformers in float32."""

import copy

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import with_separate_experts
from tests.support.engines import (
    SIZES,
    engine,
    generate,
    model_runner,
    quantized_like_the_engine,
    random_model,
    random_prompts,
)
from tests.support.marks import slow
from tests.support.parity import FP16_ERROR, assert_parity
from vllm_arc.worker.graphs.step_graphs import StepGraphs

pytestmark = pytest.mark.usefixtures("main_device")

PROMPTS = random_prompts(3, 12, 150)
DRAFTS = 2
_SIZES = {**SIZES, "hidden_size": 256}
# The heads, the latent vector and the routing have the released model's sizes.
GLM = {
    **_SIZES,
    "initializer_range": 0.04,
    "num_attention_heads": 20,
    "num_key_value_heads": 20,
    "q_lora_rank": 128,
    "n_routed_experts": 8,
    "moe_intermediate_size": 128,
    "first_k_dense_replace": 1,
    "num_nextn_predict_layers": 1,
    "topk_method": "noaux_tc",
}
ORIGINAL_LENGTH = 64
PHI = {
    "phi-4": {**_SIZES, "head_dim": 128, "num_attention_heads": 4, "num_key_value_heads": 1},
    "phi-4-mini": {
        **_SIZES,
        "hidden_size": 384,
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "head_dim": 128,
        "tie_word_embeddings": True,
        "sliding_window": 1024,  # as released, it is longer than the context
        "original_max_position_embeddings": ORIGINAL_LENGTH,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 1e4,
            "partial_rotary_factor": 0.75,
            "short_factor": [1 + pair / 48 for pair in range(48)],
            "long_factor": [1 + pair / 2 for pair in range(48)],
        },
    },
}
FORMATS = {
    "fp16": {"dtype": "float16"},
    "bf16": {"dtype": "bfloat16"},
    "int4": {"dtype": "float16", "quantization": "sym_int4"},
}


def assert_parity_replayed_and_eager(llm, oracle, prompts):
    runner = model_runner(llm)
    assert runner.fusion_report.problem is None
    assert runner.cudagraph_manager.kind and runner.cudagraph_manager.problem is None
    assert_parity(llm, oracle, prompts, new_tokens=8)
    runner.cudagraph_manager = StepGraphs()
    assert_parity(llm, oracle, prompts, new_tokens=8)


def phi(name, directory):
    return random_model(transformers.Phi3Config(**copy.deepcopy(PHI[name])), directory)


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("phi-4-mini", "int4"),
        *(slow("phi-4-mini", form) for form in ("fp16", "bf16")),
        *(slow("phi-4", form) for form in FORMATS),
    ],
)
def test_phi(name, form, tmp_path):
    oracle = phi(name, tmp_path)
    if form == "int4":
        quantized_like_the_engine(oracle, "sym_int4")
    # Transformers takes LongRoPE's long factors for a sequence beyond the original length.
    prompts = PROMPTS if name == "phi-4" else random_prompts(ORIGINAL_LENGTH + 1, 150)
    options = {"max_num_batched_tokens": 64, "enable_prefix_caching": False, **FORMATS[form]}
    with engine(tmp_path, **options) as llm:
        runner = model_runner(llm)
        fused = runner.fusion_report.fused
        assert fused["QK-norm + rotary + cache write"] == fused["gate/up + activation"] == 2
        assert fused["rotary angles from a table"] == 2
        assert all("Embedding" in layer for layer in runner.kernel_report.on_torch)
        assert_parity_replayed_and_eager(llm, oracle, prompts)


@pytest.mark.slow
def test_phi_4_mini_keeps_its_short_factors_by_default(tmp_path):
    oracle = phi("phi-4-mini", tmp_path)
    with engine(tmp_path, dtype="float16", max_model_len=None, enforce_eager=True) as llm:
        assert llm.model_config.max_model_len == ORIGINAL_LENGTH
        assert_parity(llm, oracle, random_prompts(3, ORIGINAL_LENGTH - 4), new_tokens=4)


def rounded_to_int4(mixture, directory):
    return with_separate_experts(
        lambda tree, _: quantized_like_the_engine(tree, "sym_int4"), mixture, directory
    )


@pytest.mark.parametrize("form", [slow("fp16"), slow("bf16"), "int4"])
def test_glm(form, tmp_path):
    # In bf16 near ties between experts are common, and would hide any fault. So all are chosen.
    chosen = {"num_experts_per_tok": 8} if form == "bf16" else {}
    oracle = random_model(transformers.Glm4MoeLiteConfig(**GLM | chosen), tmp_path)
    if form == "int4":
        oracle = rounded_to_int4(oracle, tmp_path)
    with engine(tmp_path, enable_prefix_caching=False, **FORMATS[form]) as llm:
        lines = "\n".join(model_runner(llm).kernel_report.lines())
        assert "latent attention x2" in lines and "to decompress long prefills" in lines
        assert f"{'int4' if form == 'int4' else '16-bit'} experts" in lines
        assert_parity_replayed_and_eager(llm, oracle, PROMPTS)


class GlmHead(torch.nn.Module):
    """GLM's MTP layer, made of Transformers' layers, since Transformers has none itself."""

    def __init__(self, model):
        super().__init__()
        body, size = model.model, model.config.hidden_size
        self.block = copy.deepcopy(body.layers[-1])
        self.enorm, self.hnorm, self.norm = (
            copy.deepcopy(norm)
            for norm in (body.layers[0].input_layernorm, self.block.input_layernorm, body.norm)
        )
        self.eh_proj = torch.cat([4 * torch.eye(size), torch.eye(size).roll(1, 0)], 1)

    def save(self, model, directory):
        """Adds it to the checkpoint as one more layer, with copies of the embedding and head."""
        path, last = directory / "model.safetensors", model.config.num_hidden_layers - 1
        tensors, prefix = load_file(path), f"model.layers.{last}."
        own = {n.removeprefix(prefix): t for n, t in tensors.items() if n.startswith(prefix)} | {
            "enorm.weight": self.enorm.weight,
            "hnorm.weight": self.hnorm.weight,
            "eh_proj.weight": self.eh_proj,
            "embed_tokens.weight": model.model.embed_tokens.weight,
            "shared_head.norm.weight": self.norm.weight,
            "shared_head.head.weight": model.lm_head.weight,
        }
        tensors |= {f"model.layers.{last + 1}.{name}": tensor for name, tensor in own.items()}
        save_file({name: tensor.detach().clone() for name, tensor in tensors.items()}, path)

    @torch.no_grad()
    def logits(self, model, tokens, drafts):
        """Yields the logits of each of the drafts that follow `tokens`."""
        body, tokens = model.model, list(tokens)
        hidden = body(torch.tensor([tokens[:-1]])).last_hidden_state
        for draft in drafts:
            embedded = body.embed_tokens(torch.tensor([tokens[1:]]))
            embedded[:, 0] = 0
            x = torch.cat([self.enorm(embedded), self.hnorm(hidden)], -1) @ self.eh_proj.T
            length = x.shape[1]
            angles = body.rotary_emb(x, torch.arange(length)[None])
            mask = torch.full((1, 1, length, length), -torch.inf).triu(1)
            last = self.norm(self.block(x, attention_mask=mask, position_embeddings=angles))[:, -1:]
            yield model.lm_head(last)[0, 0]
            tokens.append(draft)
            hidden = torch.cat([hidden, last], 1)


@pytest.mark.parametrize("form", ["fp16", slow("int4")])
def test_glm_drafts_with_its_mtp_layer(form, tmp_path, monkeypatch):
    oracle = random_model(transformers.Glm4MoeLiteConfig(**GLM, num_experts_per_tok=8), tmp_path)
    oracle.model.embed_tokens.weight.data *= 64  # so that the last token mostly decides the next
    oracle.save_pretrained(tmp_path)
    head, unrounded = GlmHead(oracle), oracle
    if form == "int4":
        oracle = rounded_to_int4(oracle, tmp_path)
    head.save(unrounded, tmp_path)
    drafts = {"method": "mtp", "num_speculative_tokens": DRAFTS}
    with engine(tmp_path, speculative_config=drafts, max_num_seqs=2, **FORMATS[form]) as llm:
        runner, proposals = model_runner(llm), []
        assert runner.fusion_report.problem is None and runner.cudagraph_manager.drafts
        assert_parity(llm, oracle, PROMPTS[:2])
        metrics = {metric.name: metric for metric in llm.get_metrics()}
        accepted = metrics["vllm:spec_decode_num_accepted_tokens"].value
        assert 0 < accepted < metrics["vllm:spec_decode_num_draft_tokens"].value
        if form == "int4":
            return  # its drafter has a rounded head of its own
        propose, states = runner.speculator.propose, runner.req_states

        def watched(batch, *args, **kwargs):
            drafted = propose(batch, *args, **kwargs)
            if not kwargs["num_speculative_tokens"]:  # in a request's last step
                return drafted
            for slot, own in zip(batch.idx_mapping.tolist(), drafted.tolist(), strict=True):
                known = int(states.total_len.gpu[slot])
                proposals.append((states.all_token_ids.gpu[slot, :known].tolist(), own))
            return drafted

        monkeypatch.setattr(runner.speculator, "propose", watched)
        generate(llm, random_prompts(2, 7, seed=3), max_tokens=12)
    assert len(proposals) > 5
    for history, drafted in proposals:
        for draft, logits in zip(drafted, head.logits(oracle, history, drafted), strict=True):
            assert logits.max() - logits[draft] <= FP16_ERROR
