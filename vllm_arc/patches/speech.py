"""Patches how audio files are read, and which tokens a transcript may have."""

import functools
import math
from typing import Any

from vllm import SamplingParams
from vllm.multimodal.media import audio

from vllm_arc.config import sampling_params


def _suppress_tokens_as_transformers_does() -> None:
    """Applies the `suppress_tokens` of an encoder-decoder model, which vLLM ignores.

    Whisper lists the symbols that begin notes such as "[Music]" there. `begin_suppress_tokens`
    keeps a transcript from being empty, which vLLM could not cut into segments.
    """
    original = SamplingParams.update_from_generation_config

    @functools.wraps(original)
    def update(params: Any, fields: dict[str, Any], eos_token_id: int | None = None) -> None:
        original(params, fields, eos_token_id)
        if fields.get("decoder_start_token_id") is None or params.allowed_token_ids:
            return
        if suppressed := fields.get("suppress_tokens"):
            params.logit_bias = dict.fromkeys(suppressed, -math.inf) | (params.logit_bias or {})
        if eos_token_id in (fields.get("begin_suppress_tokens") or ()):
            params.min_tokens = max(params.min_tokens, 1)
        sampling_params.check(params, ())

    SamplingParams.update_from_generation_config = update


def _convert_the_samples_of_every_container() -> None:
    """Makes vLLM's PyAV reader return floats in one channel, whatever the file's rate.

    It converts samples only while it resamples. Those of a file at the model's own rate, such as
    ALAC or PCM in MP4, would stay interleaved integers. So it is asked for a rate that no file has.
    """
    original = audio.load_audio_pyav

    @functools.wraps(original)
    def load(path: Any, *, sr: float | None, mono: bool = True, **limits: Any) -> Any:
        if sr is None or not mono:
            return original(path, sr=sr, mono=mono, **limits)
        samples, rate = original(path, sr=sr + 1, **limits)
        return audio.resample_audio_pyav(samples, orig_sr=rate, target_sr=sr), sr

    audio.load_audio_pyav = load


@functools.cache
def apply() -> None:
    """Applies every patch of this module, once per process."""
    _suppress_tokens_as_transformers_does()
    _convert_the_samples_of_every_container()
