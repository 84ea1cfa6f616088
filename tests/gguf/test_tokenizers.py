"""A file's tokenizer, as vLLM loads it, gives llama.cpp's tokens."""

import io
import json
from pydoc_data.topics import topics

import jinja2
import pytest
import sentencepiece
import torch
import transformers
from vllm import EngineArgs
from vllm.tokenizers import cached_tokenizer_from_config

from tests.support import gguf_files
from tests.support.engines import SMOL
from tests.support.marks import cases

AWKWARD = (
    "  two  spaces\t\ttabs \n\n\n  I'M we'Re don’t 1234567 3.14e-10 ٣٤ ①² über naïve ﬁ\r\n"  # noqa: RUF001
    "日本語のテキスト 🦙👩‍👩‍👧 \u00a0\u200b a_b__c!!!???...\\n "
    "<|im_start|>user\n hi<|im_end|> <|im_ "
    "<s> x</s>y<think> def f(x):\n        return x  \n "
)
TEXT = AWKWARD + topics["specialnames"][:6000]


def smol(pre):
    return gguf_files.vocabulary_of(transformers.AutoTokenizer.from_pretrained(SMOL), pre)


def trained_pieces(**keys):
    """A SentencePiece vocabulary, as Llama 2, Mistral 7B and Gemma 3 have."""
    output = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(topics["specialnames"].splitlines()),
        model_writer=output,
        model_type="bpe",
        vocab_size=1000,
        byte_fallback=True,
        remove_extra_whitespaces=False,
        user_defined_symbols=["<think>"],
        minloglevel=2,
    )
    pieces, ids = sentencepiece.SentencePieceProcessor(model_proto=output.getvalue()), range(1000)
    keys |= {
        "model": "llama",
        "tokens": [pieces.id_to_piece(i) for i in ids],
        "scores": [pieces.get_score(i) for i in ids],
        "token_type": [2, 3, 3, 4] + [6] * 256 + [1] * 740,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def model_config(directory, vocabulary, family="llama", keys=None, **options):
    """Returns the path of a file that has this vocabulary, and vLLM's config for it."""
    model = gguf_files.tiny_family(family, directory)
    own, tensors = gguf_files.contents(model, vocabulary=vocabulary)
    table = torch.zeros(len(vocabulary["tokenizer.ggml.tokens"]), 1)
    tensors = {"token_embd.weight": table}
    path = gguf_files.write(directory / "model.gguf", own | (keys or {}), tensors)
    return path, EngineArgs(str(path), **options).create_model_config()


VOCABULARIES = {
    **{pre: lambda pre=pre: smol(pre) for pre in ("smollm", "llama-bpe", "tekken", "gpt-4o")},
    "qwen35": lambda: smol("qwen35"),
    # Transformers has a class of its own for this family. DeepSeek's distillations want a BOS.
    "qwen2": lambda: smol("deepseek-r1-qwen") | {"tokenizer.ggml.add_bos_token": True},
    "pieces": trained_pieces,
    "no-leading-space": lambda: trained_pieces(add_space_prefix=False, add_bos_token=False),
}


@pytest.mark.parametrize(
    "name", cases(VOCABULARIES, ("llama-bpe", "tekken", "gpt-4o", "qwen35", "qwen2"))
)
def test_tokens_are_llama_cpps(name, tmp_path):
    path, config = model_config(
        tmp_path, VOCABULARIES[name](), "qwen2" if name == "qwen2" else "llama"
    )
    (tmp_path / "text").write_bytes(TEXT.encode())
    arguments = "-m", path, "-f", tmp_path / "text", "--ids", "--no-escape", "--log-disable"
    theirs = json.loads(gguf_files.run("llama-tokenize", *arguments)[0])
    tokenizer = cached_tokenizer_from_config(config)
    assert tokenizer.encode(TEXT) == theirs
    plain = AWKWARD.partition("<")[0]
    assert tokenizer.decode(tokenizer.encode(plain), skip_special_tokens=True) == plain


def test_stop_tokens_and_sampling_come_from_the_file(tmp_path):
    keys = {"tokenizer.ggml.eot_token_id": 70, "general.sampling.temp": 0.6}
    _, config = model_config(tmp_path, gguf_files.tiny_vocabulary(), keys=keys)
    assert config.try_get_generation_config()["eos_token_id"] == [0, 2, 70]  # 0 is <|endoftext|>
    assert config.get_diff_sampling_param() == {"temperature": 0.6}


def test_templates_run_in_the_sandbox(tmp_path):
    keys = {
        "tokenizer.chat_template.tool_use": "{{ messages.__class__.__base__.__subclasses__() }}"
    }
    _, config = model_config(tmp_path, gguf_files.tiny_vocabulary(), keys=keys)
    tokenizer, chat = cached_tokenizer_from_config(config), [{"role": "user", "content": "hi"}]
    assert tokenizer.apply_chat_template(chat, tokenize=False) == "<|im_start|>user:hi<|im_end|>"
    with pytest.raises(jinja2.exceptions.SecurityError):
        tokenizer.apply_chat_template(chat, tokenize=False, chat_template="tool_use")


def test_an_unknown_tokenizer_needs_the_original(tmp_path):
    vocabulary = gguf_files.tiny_vocabulary() | {"tokenizer.ggml.pre": "chameleon"}
    with pytest.raises(ValueError, match=r"pre-tokenizer 'chameleon' .* Add --tokenizer"):
        model_config(tmp_path, vocabulary)
    assert model_config(tmp_path, vocabulary, tokenizer=SMOL)[1].tokenizer == SMOL
