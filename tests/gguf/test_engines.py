"""Engines on llama-quantize's files match Transformers on the weights that `gguf` reads."""

import math
import re
from pydoc_data.topics import topics

import gguf
import openai
import pytest
import torch
import transformers

from benchmarks.perplexity import prompt_logprobs
from tests.engine.test_lora_and_pooling import adapter
from tests.support import drafts, gguf_files
from tests.support.engines import (
    SMOL,
    engine,
    generate,
    model_runner,
    quantized_like_the_engine,
    random_prompts,
)
from tests.support.marks import cases
from tests.support.parity import FP16_ERROR, Reply, assert_close_in_fp16, assert_parity
from tests.support.servers import serving
from vllm_arc.gguf import dialects
from vllm_arc.ops import gguf_blocks, reference
from vllm_arc.quantization import ggml_types, table_method
from vllm_arc.quantization.gguf_sizes import sizes_of

pytestmark = pytest.mark.usefixtures("main_device")

PROMPTS = random_prompts(3, 12, 70)
OPTIONS = {"dtype": "float16", "max_model_len": 128}
# Every projection of a fused layer or an expert has another type, as in Unsloth's files.
MIXED = {"attn_q": "iq4_xs", "attn_k": "q5_k", "ffn_gate_exps": "q3_k", "ffn_down_exps": "q5_k"}
MIXED |= {"attn_gate": "q8_0", "ffn_gate\\.": "iq4_nl"}


def file_of(model, directory, kind, *options, head=None):
    """Returns llama-quantize's file, and leaves its weights in the model."""
    source = gguf_files.write(directory / "model.gguf", *gguf_files.contents(model, head))
    path = gguf_files.quantized(source, kind, *options)
    gguf_files.with_weights(gguf_files.stored(path), model, head)
    return path


def apart(path, model, head):
    """Returns the file without its MTP layer, and a file with that layer and no other."""
    stored = {one.name: (one.data, one.tensor_type) for one in gguf.GGUFReader(path).tensors}
    last = f"blk.{model.config.num_hidden_layers}."
    own = {name: t for name, t in stored.items() if not name.startswith(last)}
    draft = {name: t for name, t in stored.items() if name.startswith(last) or "blk" not in name}
    return (
        gguf_files.write(path.with_name("own.gguf"), gguf_files.contents(model)[0], own),
        str(
            gguf_files.write(path.with_name("mtp.gguf"), gguf_files.contents(model, head)[0], draft)
        ),
    )


def with_types(types):
    return [text for item in types.items() for text in ("--tensor-type", "=".join(item))]


def bytes_on_the_card(llm):
    """Packed weights are not parameters, and a tied head's must be the embedding's own."""
    model = model_runner(llm).get_model()
    methods = [getattr(layer, "quant_method", None) for layer in model.modules()]
    packed = {id(w): w.nbytes for method in methods for w in getattr(method, "weights", ())}
    return sum(packed.values()) + sum(parameter.nbytes for parameter in model.parameters())


def assert_served_on_our_kernels(llm):
    runner = model_runner(llm)
    assert runner.fusion_report.problem is None
    assert not {"VocabParallelEmbedding", "ParallelLMHead"} & runner.kernel_report.on_torch.keys()


@pytest.mark.parametrize(
    "family", cases(gguf_files.FAMILIES, gguf_files.FAMILIES.keys() - {"llama"})
)
def test_each_family(family, tmp_path, monkeypatch):
    monkeypatch.setattr(table_method, "_VALUES_IN_A_PIECE", 192 * 256)
    model = gguf_files.tiny_family(family, tmp_path)
    path = file_of(model, tmp_path, "MXFP4_MOE" if family == "gpt-oss" else "Q4_K_M")
    dtype = "bfloat16" if family == "gemma3" else "float16"  # vLLM refuses Gemma 3 in fp16
    with engine(path, **OPTIONS | {"dtype": dtype}) as llm:
        assert_parity(llm, model, PROMPTS, new_tokens=8)
        assert_served_on_our_kernels(llm)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*gguf_blocks.FORMATS, "F16", "BF16"])
def test_each_type(kind, tmp_path):
    model = gguf_files.tiny_family("qwen2", tmp_path)
    every = "--token-embedding-type", kind.lower(), *with_types({"weight": kind.lower()})
    path = file_of(model, tmp_path, *([kind] if "F16" in kind else ["Q8_0", *every]))
    sizes = sizes_of(dialects.read(path))
    assert sizes.types.keys() == {kind, "F32"}
    with engine(path, enforce_eager=True, **OPTIONS) as llm:
        assert_parity(llm, model, PROMPTS, new_tokens=4)
        assert bytes_on_the_card(llm) == pytest.approx(sizes.on_card, rel=0.002)
    assert sizes.on_card <= 1.08 * sizes.in_file


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3.5", "qwen3.5-moe"])
def test_mixed_types_with_the_mtp_layer(family, tmp_path, monkeypatch):
    model = gguf_files.tiny_family(family, tmp_path)
    head = drafts.Head(model)
    for parameter in head.parameters():  # so that mistaking one norm for another shows
        parameter.data += 0.3 * torch.randn_like(parameter) * (parameter.dim() == 1)
    path = file_of(model, tmp_path, "Q4_K_M", *with_types(MIXED), head=head)
    speculation = {"method": "mtp", "num_speculative_tokens": 1}
    if family == "qwen3.5":  # llama.cpp's converter can also give the layer a file of its own
        path, speculation["model"] = apart(path, model, head)
    exact = {"quantize_draft": False}
    with engine(path, speculative_config=speculation, additional_config=exact, **OPTIONS) as llm:
        assert_parity(llm, model, PROMPTS, new_tokens=8)
        assert_served_on_our_kernels(llm)
        speculator, proposed = model_runner(llm).speculator, []
        propose = speculator.propose

        def watched(*args, **kwargs):
            drafted = propose(*args, **kwargs)
            proposed.append(int(drafted[0, 0]))
            return drafted

        monkeypatch.setattr(speculator, "propose", watched)
        for prompt in random_prompts(*range(5, 13)):
            proposed.clear()
            (output,) = generate(llm, [prompt], max_tokens=3)
            (logits,) = head.draft(model, [*prompt, output.outputs[0].token_ids[0]], 1)
            assert logits.max() - logits[proposed[0]] <= FP16_ERROR


@pytest.mark.slow
def test_a_converted_type_with_offloaded_experts(tmp_path):
    """The oracle has the converted weights, whose accuracy test_types.py checks."""
    model = gguf_files.tiny_family("qwen3-moe", tmp_path)
    path = file_of(model, tmp_path, "IQ3_S", "--pure", "--token-embedding-type", "iq3_s")
    file, stored = dialects.read(path), gguf_files.stored(path)
    assert sizes_of(file).converted["IQ3_S"] >= 15
    for name, tensor in file.tensors.items():
        if tensor.type == "IQ3_S":
            converted = ggml_types.read("IQ3_S", tensor.data.flatten(0, -2))
            stored[name] = "Q4_K", reference.dequantize(converted)
    gguf_files.with_weights(stored, model)
    offload = {"offload_expert_layers": 1}
    with engine(path, enforce_eager=True, additional_config=offload, **OPTIONS) as llm:
        assert_parity(llm, model, PROMPTS, new_tokens=4)


@pytest.mark.slow
def test_a_file_drafts_for_another(tmp_path):
    model = gguf_files.tiny_family("qwen3", tmp_path)
    path = file_of(model, tmp_path, "Q4_K_M")
    draft = {"method": "draft_model", "model": str(tmp_path / "model.gguf")}  # before quantizing
    speculation = draft | {"num_speculative_tokens": 1}
    with engine(path, speculative_config=speculation, enforce_eager=True, **OPTIONS) as llm:
        assert_parity(llm, model, PROMPTS, new_tokens=16)
        metrics = {metric.name: metric for metric in llm.get_metrics()}
    assert metrics["vllm:spec_decode_num_accepted_tokens"].value > 8


@pytest.mark.slow
def test_a_lora_adapter(tmp_path):
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest

    model = gguf_files.tiny_family("qwen3", tmp_path)
    path = file_of(model, tmp_path, "Q4_K_M")
    adapted = adapter(
        model, tmp_path / "lora", 8, ["q_proj", "down_proj", "embed_tokens", "lm_head"]
    )
    lora = {"enable_lora": True, "enable_lora_embedding_modules": True}
    with engine(path, enforce_eager=True, **lora, **OPTIONS) as llm:
        (output,) = llm.generate(
            {"prompt_token_ids": PROMPTS[1]},
            SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=5),
            lora_request=LoRARequest("lora", 1, str(tmp_path / "lora")),
        )
    assert_close_in_fp16([Reply.of(output, 4)], adapted)


def test_a_16_bit_file_can_be_quantized_while_loading(tmp_path):
    model = gguf_files.tiny_family("qwen2", tmp_path)
    path = file_of(model, tmp_path, "F16")
    with engine(path, quantization="sym_int8", enforce_eager=True, **OPTIONS) as llm:
        assert_parity(llm, quantized_like_the_engine(model, "sym_int8"), PROMPTS, new_tokens=2)


@pytest.mark.parametrize(
    ("name", "shape", "refusal"),
    [
        ("blk.1.attn_v.weight", None, r"layers.1.self_attn.qkv_proj: the checkpoint lacks"),
        ("blk.0.ffn_norm.weight", None, r"lacks model.layers.0.post_attention_layernorm"),
        (
            "blk.0.ffn_down.weight",
            (256, 256),
            r"layers.0.mlp.down_proj: its weight is \[256, 256\]",
        ),
        ("output.weight", (256, 256), r"lm_head: it has 256 rows, but the config implies 512"),
    ],
)
def test_a_missing_or_misshapen_tensor_is_named(name, shape, refusal, llama, tmp_path):
    keys, tensors, _ = llama
    kind = gguf.GGMLQuantizationType.Q8_0
    tensors = tensors | {name: torch.ones(shape or 1)}
    stored = {
        key: (gguf.quantize(tensor.numpy(), kind), kind) if tensor.dim() == 2 else tensor
        for key, tensor in tensors.items()
        if shape or key != name
    }
    path = gguf_files.write(tmp_path / "model.gguf", keys, stored)
    with pytest.raises(ValueError, match=refusal), engine(path, enforce_eager=True, **OPTIONS):
        pass


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    vocabulary = gguf_files.vocabulary_of(
        transformers.AutoTokenizer.from_pretrained(SMOL), "smollm"
    )
    path = tmp_path_factory.mktemp("smol") / "model.gguf"
    gguf_files.write(path, *gguf_files.contents(model, vocabulary=vocabulary))
    yield gguf_files.quantized(path, "Q4_K_M")
    path.unlink()


@pytest.mark.slow
def test_perplexity_is_llama_cpps(smol, tmp_path):
    window, count = 512, 8
    text = "\n".join(topics.values())[:30000]
    (tmp_path / "text").write_text(text)
    arguments = "-f", tmp_path / "text", "--no-escape", "-c", window, "--chunks", count, "-t", 1
    log = "".join(gguf_files.run("llama-perplexity", "-m", smol, *arguments))
    theirs = float(re.search(r"Final estimate: PPL = ([\d.]+)", log)[1])
    with engine(
        smol, skip_tokenizer_init=False, enforce_eager=True, max_model_len=window + 1
    ) as llm:
        tokens = llm.get_tokenizer().encode(text)
        windows = [tokens[i * window : (i + 1) * window] for i in range(count)]
        outputs = generate(llm, windows, max_tokens=1, prompt_logprobs=0)
        print(f"{bytes_on_the_card(llm) / smol.stat().st_size:.3f} times the file")
    # llama-perplexity scores the second half of each window.
    scored = torch.tensor(prompt_logprobs(outputs)).view(count, -1)[:, window // 2 :]
    ours = math.exp(-scored.mean())
    print(f"perplexity {ours:.4f}, and {theirs:.4f} in llama.cpp")
    assert ours == pytest.approx(theirs, rel=0.01)


@pytest.mark.slow
def test_the_server_chats_from_an_ollama_blob(smol, tmp_path):
    blob = tmp_path / f"sha256-{'0f' * 32}"
    blob.hardlink_to(smol)
    sizes = "--max-model-len=256", "--max-num-seqs=2", "--kv-cache-memory-bytes=64M"
    with serving(blob, tmp_path / "log", *sizes) as server:
        url = f"{server.await_health().url}/v1"
        with openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client:
            assert [model.id for model in client.models.list()] == [str(blob)]
            question = [{"role": "user", "content": "What is the capital of France?"}]
            (choice,) = client.chat.completions.create(
                model=str(blob), messages=question, temperature=0, max_tokens=100
            ).choices
    assert "Paris" in choice.message.content and choice.finish_reason == "stop"
    assert re.search(r"Packing layers: 100%", server.log.read_text())
