"""Tiny random models with a vision tower."""

import tokenizers
import transformers

from tests.support.engines import VOCABULARY, random_model, tiny_config
from tests.support.published_shapes import describe

SPECIAL = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
IDS = dict(
    zip(
        ("vision_start", "vision_end", "image", "video"),
        range(VOCABULARY, VOCABULARY + 4),
        strict=True,
    )
)
IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
VIDEO = IMAGE.replace("image", "video")
TOWER = {
    "depth": 2,
    "hidden_size": 144,
    "num_heads": 2,
    "intermediate_size": 200,
    "num_position_embeddings": 36,
    "initializer_range": 0.06,
}


def byte_tokenizer(*special, **named):
    """Its special tokens follow the vocabulary. The `named` ones are attributes too."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    names = [*alphabet, *(f"<{i}>" for i in range(len(alphabet), VOCABULARY))]
    words = tokenizers.Tokenizer(
        tokenizers.models.BPE({name: i for i, name in enumerate(names)}, [])
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    words.decoder = tokenizers.decoders.ByteLevel()
    words.add_special_tokens([*special, *named.values()])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="<300>", pad_token="<301>", **named
    )


def tiny_processor(side=256):
    sizes = {"patch_size": 16, "size": {"shortest_edge": 32 * 32, "longest_edge": side * side}}
    # vLLM normalises videos as it does images, and Qwen's checkpoints give both the same values.
    sizes |= dict.fromkeys(("image_mean", "image_std"), (0.5, 0.5, 0.5))
    return transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(**sizes),
        byte_tokenizer(*SPECIAL),
        transformers.Qwen3VLVideoProcessor(**sizes),
    )


def tiny_vision_model(family, directory):
    rope = {"rope_type": "default", "rope_theta": 1e3, "mrope_interleaved": True}
    if family.startswith("qwen3.5"):
        rope |= {"mrope_section": [3, 3, 2], "partial_rotary_factor": 0.25}
        # Every expert is chosen, so that no near tie between two of them moves a result.
        chosen = {"num_experts_per_tok": 8} if "moe" in family else {}
        text, tower = tiny_config(family, **chosen).to_dict(), TOWER
        kind = transformers.Qwen3_5MoeConfig if "moe" in family else transformers.Qwen3_5Config
    else:
        rope |= {"mrope_section": [12, 10, 10]}
        text, kind = tiny_config("qwen3").to_dict(), transformers.Qwen3VLConfig
        tower = {**TOWER, "deepstack_visual_indexes": [0]}
        del text["model_type"]
    config = kind(
        text_config={**text, "vocab_size": VOCABULARY + 64, "rope_parameters": rope},
        vision_config={**tower, "out_hidden_size": text["hidden_size"]},
        **{f"{name}_token_id": token for name, token in IDS.items()},
    )
    processor = tiny_processor()
    processor.save_pretrained(directory)
    return random_model(config, directory, transformers.AutoModelForImageTextToText), processor


def describe_qwen3_5_4b(directory):
    """Its shapes, without weights."""
    ids = {f"{name}_token_id": token for name, token in IDS.items()}
    describe("Qwen/Qwen3.5-4B", directory, **ids)
    tiny_processor(side=4096).save_pretrained(directory)
