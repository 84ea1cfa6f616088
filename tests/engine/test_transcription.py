"""whisper-tiny behind `vllm serve`, against Transformers' own transcripts."""

import io
import json

import httpx
import numpy as np
import pytest
import transformers

from tests.support.servers import serving
from tests.support.speech import CLIPS, RATE, WHISPER, clip, encoded

FILES = {
    "wav": {"container": "wav", "codec": "pcm_s16le", "rate": 44100, "layout": "stereo"},
    "wav from a pipe": {"container": "wav", "codec": "pcm_s24le", "streamed": True},
    "mp3": {"container": "mp3", "codec": "libmp3lame", "rate": 44100, "layout": "stereo"},
    "flac": {"container": "flac", "codec": "flac", "rate": 48000},
    "m4a": {"container": "ipod", "codec": "aac", "rate": 44100},
    "lossless m4a": {"container": "ipod", "codec": "alac", "sample": "s16p"},
    "webm from a browser": {
        "container": "webm",
        "codec": "libopus",
        "rate": 48000,
        "streamed": True,
    },
    "mkv": {"container": "matroska", "codec": "pcm_s16le", "layout": "stereo"},
}


@pytest.mark.parametrize("kind", FILES)
def test_every_kind_of_file_gives_the_same_sound(kind):
    from vllm.multimodal.media.audio import load_audio
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    speech = clip("en")
    heard, rate = load_audio(io.BytesIO(encoded(speech, **FILES[kind])), sr=RATE)
    assert rate == RATE and heard.ndim == 1 and abs(len(heard) - len(speech)) < RATE / 10
    # Codecs shift the sound a little, and FFmpeg lowers one channel by 3 dB to make two.
    ours, theirs = (np.abs(np.fft.rfft(one, 8 * RATE))[:32000] for one in (heard, speech))
    ours, theirs = (one.reshape(100, -1).mean(1) for one in (ours, theirs))
    assert 0.65 < (gain := ours.sum() / theirs.sum()) < 1.05
    assert np.linalg.norm(ours / gain - theirs) < 0.1 * np.linalg.norm(theirs)


def test_the_checkpoints_suppressed_tokens_are_masked():
    from vllm import SamplingParams
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    fields = {"suppress_tokens": [1, 2], "begin_suppress_tokens": [7]}
    whisper, decoder = (SamplingParams(logit_bias={2: 1.0}) for _ in range(2))
    whisper.update_from_generation_config(fields | {"decoder_start_token_id": 8}, 7)
    decoder.update_from_generation_config(fields, 7)
    assert (whisper.logit_bias, whisper.min_tokens) == ({1: -np.inf, 2: 1.0}, 1)
    assert (decoder.logit_bias, decoder.min_tokens) == ({2: 1.0}, 0)


@pytest.fixture(scope="module")
def post(tmp_path_factory):
    log = tmp_path_factory.mktemp("server") / "log"
    with serving(WHISPER, log) as server:
        server.await_health()

        def post(file, route="transcriptions", **fields):
            url = f"{server.url}/v1/audio/{route}"
            return httpx.post(url, files={"file": file}, data=fields, timeout=600)

        yield post
    text = log.read_text()
    assert "cross-attention x4" in text and "Graphs captured" in text and "torchcodec" not in text


@pytest.fixture(scope="module")
def transformers_hears():
    processor = transformers.WhisperProcessor.from_pretrained(WHISPER)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER)

    def hear(samples, **settings):
        features = processor(samples, sampling_rate=RATE, return_tensors="pt").input_features
        return processor.decode(model.generate(features, **settings)[0], skip_special_tokens=True)

    return hear


@pytest.mark.slow
class TestServer:
    def test_transcription_streamed_and_whole(self, post, transformers_hears):
        file, expected = (CLIPS / "en.ogg").read_bytes(), transformers_hears(clip("en"))
        assert expected == " Today we are going to talk about the history of the United States."
        assert post(file).json()["text"] == expected  # the language is detected
        m4a = encoded(clip("en"), **FILES["m4a"])
        events = post(m4a, language="en", stream=True).text.split("\n\n")[:-2]
        parts = [json.loads(event[6:])["choices"][0]["delta"]["content"] for event in events]
        assert len(parts) > 5 and "".join(parts) == expected

    def test_translation(self, post, transformers_hears):
        expected = transformers_hears(clip("es"), language="es", task="translate")
        file = (CLIPS / "es.ogg").read_bytes()
        assert post(file, "translations", language="es").json()["text"] == expected

    def test_a_recording_longer_than_the_encoder_hears(self, post):
        speech = clip("en")
        samples = np.concatenate([speech, np.zeros(31 * RATE - len(speech), np.float32), speech])
        reply = post(
            encoded(samples, "flac", "flac"), language="en", response_format="verbose_json"
        )
        first, second = (part for part in reply.json()["segments"] if "history" in part["text"])
        assert first["end"] < 10 and second["end"] > 31

    def test_sounds_that_are_not_speech_get_no_notes(self, post, transformers_hears):
        tone = 0.3 * np.sin(np.arange(3 * RATE, dtype=np.float32) * 0.2)
        expected = transformers_hears(tone, language="en", max_new_tokens=2)
        unsuppressed = transformers_hears(tone, language="en", max_new_tokens=2, suppress_tokens=[])
        reply = post(encoded(tone, "wav", "pcm_f32le"), language="en", max_completion_tokens=2)
        assert reply.json()["text"] == expected != unsuppressed

    @pytest.mark.parametrize("file", [b"", b"not audio", b"RIFF\x24\0\0\0WAVEfmt "])
    def test_a_file_without_audio_is_a_bad_request(self, post, file):
        assert post(file).status_code == 400
