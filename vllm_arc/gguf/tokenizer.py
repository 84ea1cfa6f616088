"""Builds a tokenizer that splits text as llama.cpp does, from a GGUF file's vocabulary.

Transformers' own conversion lacks SmolLM's digits, Llama 3's whole words and the setting for a
leading space, so only its patterns are used.
"""

from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS
from transformers.tokenization_utils_base import generate_merges

from vllm_arc.gguf.reader import GgufFile

_SPACE = "\u2581"  # how SentencePiece spells a space
_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
# By tokenizer.ggml.pre: the patterns that split text, one after another, before it is merged.
_SPLITS = {
    **{name: [pattern] for name, pattern in GGUF_PRE_TOKENIZER_SPLITS.items()},
    "pixtral": [GGUF_PRE_TOKENIZER_SPLITS["tekken"]],
    "gpt-2": [_GPT2_WORDS],
    **dict.fromkeys(("smollm", "starcoder", "refact", "command-r"), [r"\p{N}", _GPT2_WORDS]),  # noqa: RUF024
}
# These take a word that is in the vocabulary whole, without merging, and start with a BOS token.
_WHOLE_WORDS = ("llama3", "llama-v3", "llama-bpe", "falcon3", "tekken", "pixtral")
# A file names one or two of the tokens that end a reply. llama.cpp knows the others by their text.
_ENDINGS = {
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"),  # Llama 3
    *("<|im_end|>", "<|endoftext|>"),  # Qwen
    *("<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>"),  # Gemma
    *("<|return|>", "<|call|>"),  # gpt-oss
}
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_SENTENCEPIECE_IDS = {"unk": 0, "bos": 1, "eos": 2}  # where a file states none
_GIVE_ONE = "Add --tokenizer with the name of the original model."


def _key(file: GgufFile, name: str, default: Any = None) -> Any:
    return file.get(f"tokenizer.ggml.{name}", default)


def _tokens(file: GgufFile) -> list[str]:
    """Returns the tokens that have an embedding. Ollama's files may list more."""
    return _key(file, "tokens", [])[: file.tensor("token_embd.weight").shape[0]]


def special_ids(file: GgufFile) -> dict[str, int]:
    """Returns the ids that the file has for the roles bos, eos, unk and pad."""
    defaults = _SENTENCEPIECE_IDS if _key(file, "model") == "llama" else {}
    ids = {role: _key(file, f"{key}_token_id", defaults.get(role)) for role, key in _ROLES.items()}
    known = range(len(_tokens(file)))
    return {role: number for role, number in ids.items() if number is not None and number in known}


def stop_ids(file: GgufFile) -> list[int]:
    """Returns the tokens that end a reply."""
    stated = {special_ids(file).get("eos"), *_key(file, "eos_token_ids", [])}
    stated |= {_key(file, "eot_token_id"), _key(file, "eom_token_id")}
    return [i for i, token in enumerate(_tokens(file)) if i in stated or token in _ENDINGS]


def _stored_merges(file: GgufFile, vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    # A merge is two tokens with a space between them, and the first may itself be a space.
    cuts = ((merge, merge.find(" ", 1)) for merge in file.get("tokenizer.ggml.merges"))
    pairs = ((merge[:cut], merge[cut + 1 :]) for merge, cut in cuts)
    return [(a, b) for a, b in pairs if a in vocabulary and b in vocabulary and a + b in vocabulary]


def _byte_level(file: GgufFile, vocabulary: dict[str, int]) -> Tokenizer:
    if (kind := _key(file, "pre", "default")) not in _SPLITS:
        raise file.refusal(f"its pre-tokenizer '{kind}' is not known", _GIVE_ONE)
    merges = _stored_merges(file, vocabulary)
    tokenizer = Tokenizer(BPE(vocabulary, merges, ignore_merges=kind in _WHOLE_WORDS))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _SPLITS[kind]]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    if _key(file, "normalizer.nfc"):
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def _sentencepiece(file: GgufFile, vocabulary: dict[str, int]) -> Tokenizer:
    """Gemma 4's file lists its merges. Others imply them: the best-scoring result merges first."""
    has_merges = _key(file, "model") == "gemma4"
    if has_merges:
        merges = _stored_merges(file, vocabulary)
    else:
        scores = zip(_tokens(file), file.get("tokenizer.ggml.scores"), strict=False)
        merges = generate_merges(vocabulary, dict(scores))
    tokenizer = Tokenizer(BPE(vocabulary, merges, byte_fallback=True))
    spelling: list[Any] = [normalizers.Replace(" ", _SPACE)]
    reading = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if not has_merges and _key(file, "add_space_prefix", True):
        spelling.append(normalizers.Prepend(_SPACE))
        reading.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer = normalizers.Sequence(spelling)
    tokenizer.decoder = decoders.Sequence(reading)
    return tokenizer


def _framing(file: GgufFile, tokens: list[str]) -> TemplateProcessing:
    """Returns the step that adds the BOS and EOS tokens, if the model wants them."""
    model, ids = _key(file, "model"), special_ids(file)
    usual = model == "llama" or _key(file, "pre") in _WHOLE_WORDS
    wanted = {
        "bos": _key(file, "add_bos_token", usual) or model == "gemma4",
        "eos": _key(file, "add_eos_token"),
    }
    roles = [role for role in wanted if wanted[role] and role in ids]
    return TemplateProcessing(
        single=[piece for piece in ("bos", "$A", "eos") if piece in (*roles, "$A")],
        special_tokens=[
            {"id": role, "ids": [ids[role]], "tokens": [tokens[ids[role]]]} for role in roles
        ],
    )


def tokenizer_of(file: GgufFile) -> Tokenizer:
    builders = {"gpt2": _byte_level, "llama": _sentencepiece, "gemma4": _sentencepiece}
    if (model := _key(file, "model", "none")) not in builders:
        raise file.refusal(f"its tokenizer '{model}' is not served", _GIVE_ONE)
    tokens, stops = _tokens(file), stop_ids(file)
    tokenizer = builders[model](file, {token: i for i, token in enumerate(tokens)})
    added = []
    for i, (token, kind) in enumerate(zip(tokens, _key(file, "token_type", []), strict=False)):
        special = kind in (TokenType.CONTROL, TokenType.UNKNOWN) or i in stops
        if special or kind == TokenType.USER_DEFINED:
            added.append(AddedToken(token, normalized=False, special=special))
    tokenizer.add_tokens(added)
    tokenizer.post_processor = _framing(file, tokens)
    return tokenizer


def tokenizer_config_of(file: GgufFile) -> dict[str, Any]:
    """Returns tokenizer_config.json. Transformers renders its chat templates in Jinja's sandbox."""
    tokens = _tokens(file)
    config: dict[str, Any] = {
        "tokenizer_class": "TokenizersBackend",
        **{f"{role}_token": tokens[number] for role, number in special_ids(file).items()},
    }
    templates = [
        {"name": key.removeprefix("tokenizer.chat_template")[1:] or "default", "template": text}
        for key, text in file.metadata.items()
        if key.split(".")[:2] == ["tokenizer", "chat_template"]
    ]
    if templates:
        config["chat_template"] = templates if len(templates) > 1 else templates[0]["template"]
    return config
