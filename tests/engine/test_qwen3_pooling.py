"""Qwen3-Embedding and Qwen3-Reranker, laid out as their checkpoints are and started as the manual
says, against Transformers."""

import json
import re

import httpx
import pytest
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from tests.support.engines import engine, quantized_like_the_engine, random_model, tiny_config
from tests.support.marks import slow
from tests.support.servers import ROOT, serving

pytestmark = pytest.mark.usefixtures("main_device")

MANUAL = (ROOT / "docs/manual/embeddings.md").read_text()
TEMPLATE = re.search("```jinja\n(.*?)```", MANUAL, re.DOTALL)[1]
OVERRIDES = json.loads(re.search("""'({"architectures".*?)'""", MANUAL, re.DOTALL)[1])
QUERY = "What is the capital of France?"
# With steps of 64 tokens, the second is prefilled in parts, and the third finds it in the cache.
TEXTS = ["a", "Rivers carry water. " * 5, "Rivers carry water. " * 4 + "Paris.", "A dog runs."]
SIZES = {"skip_tokenizer_init": False, "max_num_batched_tokens": 64}
TOLERANCES = {"float16": 0.01, "bfloat16": 0.06}


def save_tokenizer(directory):
    names = [*sorted(ByteLevel.alphabet()), "no", "yes"]
    tokenizer = transformers.Qwen2Tokenizer(vocab={n: i for i, n in enumerate(names)}, merges=[])
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.save_pretrained(directory)
    return tokenizer


def embedder(directory, quantization, tied=True):
    """Returns the embeddings of TEXTS. The file is a bare decoder with a causal model's name."""
    config = tiny_config("qwen3", tie_word_embeddings=tied)
    model, tokenizer = (
        random_model(config, directory, transformers.AutoModel),
        save_tokenizer(directory),
    )
    model.config.architectures = ["Qwen3ForCausalLM"]
    model.config.save_pretrained(directory)
    parts = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (kind, path) in enumerate(parts.items())
    ]
    (directory / "modules.json").write_text(json.dumps(modules))
    (directory / "1_Pooling").mkdir()
    pooling = {"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}
    (directory / "1_Pooling/config.json").write_text(json.dumps(pooling))
    model = quantized_like_the_engine(model, quantization) if quantization else model
    states = [model(**tokenizer(text, return_tensors="pt")).last_hidden_state for text in TEXTS]
    return torch.nn.functional.normalize(torch.stack([one[0, -1] for one in states])).detach()


def reranker(directory, quantization, tied=True, converted=False, task=None):
    """Returns the logit of "yes" less that of "no" for each text, after the model card's prompt."""
    config, tokenizer = tiny_config("qwen3", tie_word_embeddings=tied), save_tokenizer(directory)
    model = random_model(config, directory)
    no, yes = model.lm_head.weight[tokenizer.convert_tokens_to_ids(["no", "yes"])]
    if converted:
        config.num_labels = 1
        classifier = transformers.Qwen3ForSequenceClassification(config)
        classifier.model, classifier.score.weight.data = model.model, (yes - no)[None]
        classifier.save_pretrained(directory)
    decoder = quantized_like_the_engine(model.model, quantization) if quantization else model.model
    task = task or "Given a web search query, retrieve relevant passages that answer the query"
    prompts = [
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query "
        'and the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
        f"<|im_start|>user\n<Instruct>: {task}\n<Query>: {QUERY}\n<Document>: {text}<|im_end|>\n"
        "<|im_start|>assistant\n<think>\n\n</think>\n\n"
        for text in TEXTS
    ]
    states = [decoder(**tokenizer(one, return_tensors="pt")).last_hidden_state for one in prompts]
    return torch.stack([one[0, -1] @ (yes - no) for one in states]).detach()


@pytest.mark.parametrize(
    ("dtype", "quantization", "tied"),
    [("float16", "sym_int4", False), slow("float16", None, True), slow("bfloat16", None, False)],
)
def test_embeddings(dtype, quantization, tied, tmp_path):
    expected = embedder(tmp_path, quantization, tied)
    with engine(tmp_path, dtype=dtype, quantization=quantization, **SIZES) as llm:
        ours = torch.tensor([output.outputs.embedding for output in llm.embed(TEXTS)])
    assert (ours - expected).norm(dim=1).max() < TOLERANCES[dtype] < torch.pdist(expected).min() / 2


@pytest.mark.parametrize(
    ("dtype", "quantization", "tied", "converted"),
    [
        ("float16", "sym_int4", False, False),
        slow("float16", "sym_int4", True, False),
        slow("float16", "sym_int4", True, True),
        slow("float16", None, False, True),
        slow("bfloat16", None, True, False),
    ],
)
def test_reranking(dtype, quantization, tied, converted, tmp_path):
    expected = reranker(tmp_path, quantization, tied, converted)
    options = SIZES | {"hf_overrides": {} if converted else OVERRIDES}
    with engine(tmp_path, dtype=dtype, quantization=quantization, **options) as llm:
        outputs = llm.score(QUERY, TEXTS, chat_template=TEMPLATE)
    ours = torch.tensor([output.outputs.score for output in outputs])
    assert not torch.equal(ours, ours.to(getattr(torch, dtype)).float())  # a float32 sigmoid
    torch.testing.assert_close(ours.logit(), expected, rtol=0, atol=2 * TOLERANCES[dtype])
    assert expected.max() - expected.min() > 8 * TOLERANCES[dtype]


def ask(directory, route, request, *arguments):
    sizes = "--dtype=float16", f"--kv-cache-memory-bytes={64 << 20}"
    with serving(directory, directory / "log", *sizes, *arguments) as server:
        return httpx.post(server.await_health().url + route, json=request, timeout=600).json()


@pytest.mark.slow
def test_the_embeddings_route(tmp_path):
    expected = torch.nn.functional.normalize(embedder(tmp_path, None)[:, :64])
    overrides = "--hf-overrides=" + re.search("""'({"is_matryoshka".*?)'""", MANUAL)[1]
    reply = ask(tmp_path, "/v1/embeddings", {"input": TEXTS, "dimensions": 64}, overrides)
    ours = torch.tensor([one["embedding"] for one in reply["data"]])
    assert (ours - expected).norm(dim=1).max() < TOLERANCES["float16"]


@pytest.mark.slow
def test_the_rerank_route(tmp_path):
    expected = reranker(tmp_path, "sym_int4", task="Find the city").sigmoid()
    (template := tmp_path / "reranker.jinja").write_text(TEMPLATE)
    request = {"query": QUERY, "documents": TEXTS, "instruction": "Find the city"}
    arguments = f"--chat-template={template}", f"--hf-overrides={json.dumps(OVERRIDES)}"
    reply = ask(tmp_path, "/v1/rerank", request, "--quantization=sym_int4", *arguments)
    assert [one["index"] for one in reply["results"]] == expected.argsort(descending=True).tolist()
    for one in reply["results"]:
        assert one["relevance_score"] == pytest.approx(expected[one["index"]].item(), abs=0.005)
