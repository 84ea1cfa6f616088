"""LoRA against PEFT, and embedding and reranking against sentence-transformers."""

import copy
import json
import re

import pytest
import torch
import transformers

from tests.support.engines import (
    SMOL,
    engine,
    model_runner,
    quantized_like_the_engine,
    random_prompts,
    tiny_model,
)
from tests.support.marks import slow
from tests.support.parity import FP16_ERROR, Reply, assert_close_in_fp16, errors

pytestmark = pytest.mark.usefixtures("main_device")

TEXTS = [
    "A dog runs.",
    "Rivers carry water to the sea. " * 12,
    "Paris is the capital of France.",
    "a",
]


def adapter(model, directory, rank, targets):
    """Saves a random adapter, and returns the model with it."""
    import peft

    torch.manual_seed(rank)
    settings = peft.LoraConfig(
        r=rank, lora_alpha=rank // 2, target_modules=targets, init_lora_weights=False
    )
    adapted = peft.get_peft_model(copy.deepcopy(model), settings)
    adapted.save_pretrained(directory, save_embedding_layers=False)
    return adapted.eval()


@pytest.mark.parametrize(
    ("family", "quantization"),
    [("llama", "sym_int4"), ("qwen3", None), slow("qwen3", "sym_int4"), slow("qwen3.5", None)],
)
def test_several_adapters_in_one_batch(family, quantization, tmp_path):
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest

    base, embeddings = tiny_model(family, tmp_path), family == "qwen3"
    base = quantized_like_the_engine(base, quantization) if quantization else base
    targets = [
        "all-linear",
        ["q_proj", "v_proj"],
        ["down_proj", *["embed_tokens", "lm_head"] * embeddings],
    ]
    oracles = [
        base,
        *(adapter(base, tmp_path / str(i), 4 * i, t) for i, t in enumerate(targets, 1)),
    ]
    adapters = [None, *(LoRARequest(str(i), i, str(tmp_path / str(i))) for i in (1, 2, 3))]
    prompts = [{"prompt_token_ids": prompt} for prompt in random_prompts(5, 70, 9, 3)]
    # Three adapters take turns in two slots.
    with engine(
        tmp_path,
        dtype="float16",
        quantization=quantization,
        enable_lora=True,
        max_loras=2,
        enable_lora_embedding_modules=embeddings,
    ) as llm:
        runner = model_runner(llm)
        assert runner.fusion_report.problem is None and runner.cudagraph_manager.problem is None
        assert not runner.allows_steady_decode  # each step chooses its adapters
        outputs = llm.generate(
            prompts,
            SamplingParams(
                temperature=0,
                max_tokens=8,
                logprobs=5,
                prompt_logprobs=None if embeddings else 5,
                ignore_eos=True,
            ),
            lora_request=adapters,
        )
    for oracle, output in zip(oracles, outputs, strict=True):
        assert_close_in_fp16(replies := [Reply.of(output, 8)], oracle)
        assert oracle is base or errors(replies, base).mean > 2 * FP16_ERROR


def test_embeddings(main_device, monkeypatch):
    from sentence_transformers import SentenceTransformer

    monkeypatch.setattr(type(main_device), "largest_allocation", 4 << 30)  # as on an A770
    name = "sentence-transformers/all-MiniLM-L6-v2"
    with engine(
        name, skip_tokenizer_init=False, max_model_len=None, kv_cache_memory_bytes=None
    ) as llm:
        assert any(
            line.startswith("encoder attention x6")
            for line in model_runner(llm).kernel_report.lines()
        )
        ours = torch.tensor([output.outputs.embedding for output in llm.embed(TEXTS)])
    theirs = SentenceTransformer(name, device="cpu").encode(TEXTS, convert_to_tensor=True)
    assert ((ours - theirs).norm(dim=1) < 0.005).all()


@pytest.fixture
def masked_lm():
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
    config = transformers.XLMRobertaConfig(
        vocab_size=512, num_hidden_layers=2, max_position_embeddings=514, **sizes
    )
    return transformers.XLMRobertaForMaskedLM(config).eval()


def assert_embeds_like(encoder, directory, **options):
    tokens = [0, 5, 6, 7, 2]
    options |= {"tokenizer": SMOL, "skip_tokenizer_init": False, "dtype": "float16"}
    with engine(directory, **options) as llm:
        (output,) = llm.embed([{"prompt_token_ids": tokens}])
    first = encoder(torch.tensor([tokens])).last_hidden_state[0, 0]
    assert (torch.tensor(output.outputs.embedding) - first / first.norm()).norm() < 0.005


def test_a_masked_language_model_embeds_as_its_refusal_advises(masked_lm, tmp_path):
    masked_lm.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="masked tokens") as refusal:
        assert_embeds_like(masked_lm.roberta, tmp_path, runner="pooling", convert="embed")
    advice = json.loads(re.search("--hf-overrides '(.*?)'", str(refusal.value))[1])
    assert_embeds_like(masked_lm.roberta, tmp_path, hf_overrides=advice)


def test_an_embedder_needs_no_pooler(masked_lm, tmp_path):
    assert masked_lm.roberta.pooler is None
    masked_lm.roberta.save_pretrained(tmp_path)
    assert_embeds_like(masked_lm.roberta, tmp_path, model_impl="transformers")


def test_reranking():
    from sentence_transformers import CrossEncoder

    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "What is the capital of France?"
    with engine(name, skip_tokenizer_init=False) as llm:
        ours = torch.tensor([output.outputs.score for output in llm.score(query, TEXTS)])
    theirs = torch.tensor(
        CrossEncoder(name, device="cpu").predict([(query, text) for text in TEXTS])
    )
    assert ours.argmax() == 2
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0.03)
