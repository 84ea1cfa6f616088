"""Tiny random models of other families than Qwen3's, with their towers and processors."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import transformers as hf
from PIL import Image

from tests.support.drafters import DENSE_GEMMA
from tests.support.engines import SIZES, VOCABULARY, generate, random_model, tiny_config
from tests.support.images import byte_tokenizer
from tests.support.parity import Reply

TOWER = {
    "hidden_size": 144,
    "intermediate_size": 208,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.06,
}
_TEXT = {**SIZES, "vocab_size": VOCABULARY + 64}
_HALVES = dict.fromkeys(("image_mean", "image_std"), (0.5, 0.5, 0.5))


def _text(family, **changes):
    return tiny_config(family, vocab_size=_TEXT["vocab_size"], **changes).to_dict()


def _ids(tokenizer, *kinds):
    return {f"{kind}_token_id": getattr(tokenizer, f"{kind}_token_id") for kind in kinds}


def _gemma3():
    """An image has 36 tokens, which is more than the sliding window."""
    words = byte_tokenizer(boi_token="<boi>", eoi_token="<eoi>", image_token="<soft>")
    words.add_tokens(["\n" * count for count in range(1, 5)])
    pixels = hf.Gemma3ImageProcessor(size={"height": 168, "width": 168})
    config = hf.Gemma3Config(
        text_config=_text("gemma3"),
        vision_config={**TOWER, "image_size": 168, "patch_size": 14, "vision_use_head": False},
        mm_tokens_per_image=36,
        **{
            name.replace("_id", "_index"): token
            for name, token in _ids(words, "boi", "eoi", "image").items()
        },
    )
    return config, hf.Gemma3Processor(pixels, words, image_seq_length=36)


_GEMMA4_TOWER = {**TOWER, "num_key_value_heads": 2, "head_dim": 72, "position_embedding_size": 320}


def _gemma4(text, tower, audio=None, name="Gemma4"):
    """An image has up to 70 tokens, which is nearly three sliding windows."""
    kinds = ("boi", "eoi", "image", "boa", "audio", "video")
    words = byte_tokenizer(**{f"{kind}_token": f"<|{kind}|>" for kind in (*kinds, "eoa")})
    sizes = {"patch_size": 4, "pooling_kernel_size": 2}
    processor = getattr(hf, f"{name}Processor")(
        getattr(hf, f"{name}AudioFeatureExtractor")(),
        getattr(hf, f"{name}ImageProcessor")(**sizes, max_soft_tokens=70),
        words,
        getattr(hf, f"{name}VideoProcessor")(**sizes, num_frames=2),
        image_seq_length=70,
    )
    text = _text("gemma4", **DENSE_GEMMA, **text)
    del text["model_type"]
    config = getattr(hf, f"{name}Config")(
        text_config=text,
        vision_config={**tower, **sizes, "default_output_length": 70},
        audio_config=audio,
        eoa_token_index=words.eoa_token_id,
        **_ids(words, *kinds),
    )
    return config, processor


def _large_gemma4():
    return _gemma4({"use_bidirectional_attention": "vision"}, _GEMMA4_TOWER | {"standardize": True})


def _unified_gemma4():
    """It has no tower, and projects its patches directly."""
    embedder = {"mm_embed_dim": 128, "output_proj_dims": 128, "num_soft_tokens": 70}
    return _gemma4({"use_bidirectional_attention": "vision"}, embedder, name="Gemma4Unified")


def _small_gemma4():
    """As E2B and E4B: causal images, embeddings for each layer, clipping and an audio tower."""
    text = {"hidden_size_per_layer_input": 64, "vocab_size_per_layer_input": _TEXT["vocab_size"]}
    audio = {"hidden_size": 64, "num_hidden_layers": 1, "output_proj_dims": 64}
    return _gemma4(text, _GEMMA4_TOWER | {"use_clipped_linears": True}, audio)


def _mistral3():
    words = byte_tokenizer("[IMG]", "[IMG_BREAK]", "[IMG_END]")
    pixels = hf.PixtralImageProcessor(size={"longest_edge": 224}, patch_size=14)
    config = hf.Mistral3Config(
        text_config=_text("mistral", sliding_window=None),
        vision_config={**TOWER, "image_size": 224, "patch_size": 14, "hidden_act": "silu"},
        image_token_index=words.convert_tokens_to_ids("[IMG]"),
        tie_word_embeddings=False,
    )
    return config, hf.PixtralProcessor(pixels, words, patch_size=14, spatial_merge_size=2)


def _qwen2_5_vl():
    """The first layer's windows are 2 x 2 tokens, and those at an image's edge are smaller."""
    kinds = {"vision_start": "", "vision_end": "", "image": "_pad", "video": "_pad"}
    words = byte_tokenizer(**{f"{kind}_token": f"<|{kind}{end}|>" for kind, end in kinds.items()})
    sizes = {"size": {"shortest_edge": 28 * 28, "longest_edge": 224 * 224}, **_HALVES}
    rope = {"rope_type": "default", "rope_theta": 1e3, "mrope_section": [8, 12, 12]}
    config = hf.Qwen2_5_VLConfig(
        text_config={**_TEXT, "hidden_size": 384, "rope_parameters": rope},
        vision_config={
            **TOWER,
            "intermediate_size": 204,  # as the real 3,420, not a multiple of 8
            "out_hidden_size": 384,
            "window_size": 56,
            "fullatt_block_indexes": [1],
        },
        **_ids(words, *kinds),
    )
    pixels, frames = hf.Qwen2VLImageProcessor(**sizes), hf.Qwen2VLVideoProcessor(**sizes)
    return config, hf.Qwen2_5_VLProcessor(pixels, words, frames)


def _glimmer():
    marks = ("patch", "video", "image_start", "image_end", "vid_start", "vid_end")
    words = byte_tokenizer(*(f"<|{mark}|>" for mark in (*marks, "vid_frame_separator")))
    processor = hf.MuseGlimmerProcessor(
        hf.MuseGlimmerImageProcessor(max_image_tokens=64),
        hf.MuseGlimmerVideoProcessor(max_video_frame_tokens=16, num_frames=4, return_metadata=True),
        words,
    )
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 24}
    windows = {"layer_types": ["window_attention", "full_attention"]}
    config = hf.MuseGlimmerConfig(
        text_config={**_TEXT, **layers, "layer_rope_theta": [1e4, 0], "output_multiplier": 1.0},
        vision_config={**TOWER, **windows, "pos_emb_height": 6, "pos_emb_width": 6},
        out_hidden_size=4 * TOWER["hidden_size"],
        projector_hidden_size=128,
        image_token_id=processor.image_token_id,
        video_token_id=processor.video_token_id,
    )
    return config, processor


def _llava():
    words = byte_tokenizer(image_token="<image>")
    crop = {"size": {"shortest_edge": 84}, "crop_size": {"height": 84, "width": 84}}
    tower = {"model_type": "clip_vision_model", "num_hidden_layers": 3}
    config = hf.LlavaConfig(
        text_config=_text("llama"),
        vision_config={**TOWER, **tower, "image_size": 84, "patch_size": 14},
        image_token_index=words.image_token_id,
    )
    pixels = hf.CLIPImageProcessor(**crop)
    return config, hf.LlavaProcessor(pixels, words, 14, "default", num_additional_image_tokens=1)


def _idefics3():
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    words = byte_tokenizer("<image>", "<fake_token_around_image>", "<global-img>", *tiles)
    sizes = {"size": {"longest_edge": 112}, "max_image_size": {"longest_edge": 56}}
    processor = hf.Idefics3Processor(hf.Idefics3ImageProcessor(**sizes), words, image_seq_len=4)
    config = hf.Idefics3Config(
        text_config=_text("llama"),
        vision_config={**TOWER, "image_size": 56, "patch_size": 14},
        image_token_id=processor.image_token_id,
        pad_token_id=0,
    )
    return config, processor


def _internvl():
    names = {"start_image": "<img>", "end_image": "</img>", "context_image": "<IMG_CONTEXT>"}
    words = byte_tokenizer(video_token="<video>", **{f"{k}_token": v for k, v in names.items()})
    size = {"size": {"height": 56, "width": 56}}
    pixels = hf.GotOcr2ImageProcessor(**size, max_patches=4)
    config = hf.InternVLConfig(
        text_config=_text("qwen3"),
        vision_config={**TOWER, "image_size": [56, 56], "patch_size": [14, 14]},
        image_token_id=words.context_image_token_id,
        image_seq_length=4,
        tie_word_embeddings=False,
    )
    return config, hf.InternVLProcessor(pixels, words, hf.InternVLVideoProcessor(**size), 4)


class Family(NamedTuple):
    make: Callable  # returns the config and the processor
    image: str  # what stands for one in a prompt
    video: str = ""


_QWEN = "<|vision_start|><|{}_pad|><|vision_end|>"
FAMILIES = {
    "gemma3": Family(_gemma3, "<boi>"),
    "gemma4": Family(_large_gemma4, "<|image|>", "<|video|>"),
    "gemma4-small": Family(_small_gemma4, "<|image|>"),
    "gemma4-unified": Family(_unified_gemma4, "<|image|>"),
    "mistral3": Family(_mistral3, "[IMG]"),
    "qwen2.5-vl": Family(_qwen2_5_vl, _QWEN.format("image"), _QWEN.format("video")),
    "glimmer": Family(_glimmer, "<|patch|>", "<|video|>"),
    "llava": Family(_llava, "<image>"),
    "idefics3": Family(_idefics3, "<image>"),
    "internvl": Family(_internvl, "<IMG_CONTEXT>"),
}


def picture(width, height):
    """Returns large random squares. A tower would find all patches of plain noise alike."""
    squares = torch.randint(256, (-(-height // 12), -(-width // 12), 3), dtype=torch.uint8)
    return Image.fromarray(squares.numpy()).resize((width, height), Image.Resampling.NEAREST)


class Oracle(torch.nn.Module):
    """Transformers' model, which finds a prompt's images by its tokens, as `parity` calls it."""

    def __init__(self, family, directory):
        super().__init__()
        config, self.processor = FAMILIES[family].make()
        self.model = random_model(config, directory, hf.AutoModelForImageTextToText)
        with torch.no_grad():  # these start as zeros, ones or infinities
            for name, tensor in self.model.state_dict().items():
                if name.endswith(("mm_input_projection_weight", "position_embedding_table")):
                    tensor.copy_((0.06 * torch.randn_like(tensor)).bfloat16())
                elif name.endswith(("put_min", "put_max", "std_scale", "std_bias")):
                    tensor.fill_({"min": -2.0, "max": 2.0, "ale": 0.125, "ias": 0.5}[name[-3:]])
                elif name.endswith("q_norm.weight") and "gemma4" in family:
                    tensor /= 4  # its scores have no other scale, and rounding would dominate
        self.model.save_pretrained(directory)
        self.processor.save_pretrained(directory)
        # As the engine loads it: with an older torchvision, some processors then resize with PIL.
        self.processor = hf.AutoProcessor.from_pretrained(directory)
        self.inputs, self.marks_images = {}, True

    def prompt(self, text, images=(), video=None, **settings):
        """Returns the engine's prompt, and remembers what Transformers makes of it."""
        media = {"images": [list(images)]} if images else {}
        if video:
            media = {"videos": [video[0]], "video_metadata": [video[1]], "do_sample_frames": False}
        inputs = dict(self.processor(text=[text], return_tensors="pt", **media, **settings))
        del inputs["attention_mask"]
        self.inputs[tuple(inputs.pop("input_ids")[0].tolist())] = inputs
        data = {"image": list(images)} if images else {}
        if video:
            data = {"video": (video[0], {**video[1], "do_sample_frames": False})}
        return {"prompt": text, "multi_modal_data": data, "mm_processor_kwargs": settings}

    def forward(self, ids):
        tokens, dtype = tuple(ids[0].tolist()), self.model.dtype
        prompt = max((known for known in self.inputs if tokens[: len(known)] == known), key=len)
        inputs = {}
        for name, value in self.inputs[prompt].items():
            if name.endswith("token_type_ids"):
                value = torch.nn.functional.pad(value, (0, len(tokens) - len(prompt)))
                value = value * self.marks_images
            inputs[name] = value.to(dtype) if name.startswith("pixel_values") else value
        if self.model.config.model_type == "gemma4_unified":
            # Its forward() would mask otherwise than its generate(), which agrees with Gemma 4.
            embeds, kinds = self.model.get_input_embeddings()(ids), inputs["mm_token_type_ids"]
            masks = self.model.create_masks_for_generate
            inputs["attention_mask"] = masks(self.model.config, embeds, None, None, None, kinds)
        self.model.model.rope_deltas = None
        return self.model(ids, use_cache=False, **inputs)


def ask_about(llm, prompts, new_tokens=6, prompt_logprobs=5):
    """Returns the replies, in which no token stands for an image."""
    special = dict.fromkeys(range(VOCABULARY, _TEXT["vocab_size"]), -100)
    settings = {"logprobs": 5, "prompt_logprobs": prompt_logprobs, "logit_bias": special}
    outputs = generate(llm, prompts, max_tokens=new_tokens, **settings)
    return [Reply.of(output, new_tokens) for output in outputs], outputs
