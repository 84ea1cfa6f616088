"""Speech for the tests, the files that people keep it in, and a tiny random Whisper.

The clips are eSpeak NG 1.51 at 140 words a minute, in its voices en-us and es, stored as Opus.
They say "Today we are going to talk about the history of the United States" and "Muchas gracias por
todo". whisper-tiny has no near tie in decoding either, which rounding could turn.
"""

import io
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from tests.support.engines import random_model

WHISPER = "openai/whisper-tiny"
RATE = 16000
CLIPS = Path(__file__).with_name("clips")


def clip(language):
    import soundfile

    samples, rate = soundfile.read(CLIPS / f"{language}.ogg", dtype="float32")
    assert rate == RATE
    return samples


class _Pipe(io.BytesIO):
    def seekable(self):
        return False


def encoded(samples, container, codec, rate=RATE, layout="mono", sample=None, streamed=False):
    """Returns the file that FFmpeg writes. A `streamed` one has no length in its header."""
    import av

    file = _Pipe() if streamed else io.BytesIO()
    with av.open(file, "w", format=container) as output:
        stream = output.add_stream(codec, rate=rate, layout=layout)
        stream.format = sample or stream.format
        frame = av.AudioFrame.from_ndarray(samples[None], format="fltp", layout="mono")
        frame.sample_rate, frame.pts = RATE, 0
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def tiny_whisper(directory):
    """Saves a random Whisper that hears two seconds, and returns it with its processor."""
    alphabet = sorted(ByteLevel.alphabet())
    names = [*alphabet, "<|endoftext|>", "<|startoftranscript|>"]
    tokenizer = transformers.WhisperTokenizer(vocab={n: i for i, n in enumerate(names)}, merges=[])
    tokenizer.add_tokens(names[-1:], special_tokens=True)
    extractor = transformers.WhisperFeatureExtractor(chunk_length=2)
    transformers.WhisperProcessor(extractor, tokenizer).save_pretrained(directory)
    config = transformers.WhisperConfig(
        vocab_size=len(names),
        d_model=128,
        encoder_layers=2,
        decoder_layers=3,
        encoder_attention_heads=2,
        decoder_attention_heads=2,
        encoder_ffn_dim=256,
        decoder_ffn_dim=384,
        max_source_positions=100,
        max_target_positions=96,
        init_std=0.15,
        decoder_start_token_id=257,
        begin_suppress_tokens=None,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 256),
    )
    return random_model(config, directory, transformers.AutoModelForSpeechSeq2Seq), extractor


def chirp(seed):
    """Returns up to two seconds of a sound that differs with the seed."""
    time = np.arange(RATE * (4 + seed % 5) // 4) / RATE
    return np.sin(2 * np.pi * (200 + 450 * seed + 300 * time) * time).astype(np.float32)


class Listening(torch.nn.Module):
    """A speech model that has heard `samples`, and is called with tokens like a language model."""

    def __init__(self, model, extractor, samples):
        super().__init__()
        self.model = model
        self.features = extractor(samples, sampling_rate=RATE, return_tensors="pt").input_features

    def forward(self, tokens):
        return self.model(self.features.to(self.model.dtype), decoder_input_ids=tokens)
