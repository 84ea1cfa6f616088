"""The fit check's size of a model is a lower bound, and a close one, of what is really loaded."""

import gc

import pytest

from tests.engine.test_loading import eager, write
from tests.engine.test_moe import PeakMemory
from tests.engine.test_quantization import ct, gptq
from tests.support.checkpoints import editing, gpt_oss_mxfp4
from tests.support.engines import HYBRIDS, MOE_MODELS, tiny_model
from tests.support.images import tiny_processor, tiny_vision_model
from tests.support.marks import cases
from vllm_arc.config.memory_footprint import footprint
from vllm_arc.loading.loader import ArcModelLoader

pytestmark = pytest.mark.usefixtures("main_device")


def with_auto_rounds_head(model, directory):
    gptq(4, 128, True, keep=())(model, directory)
    head = {"extra_config": {"lm_head": {"bits": 4}}, "lm_head": False}
    with editing(directory, quant_method="auto-round", **head):
        pass


INT4 = {"quantization": "sym_int4"}
KINDS = {
    **{family: (family, None, {}) for family in ("llama", "qwen2", *MOE_MODELS, "qwen3-next")},
    **{f"{family} in int4": (family, None, INT4) for family in ("deepseek-v3", "qwen3.5-moe")},
    "int8 and its head": (
        *("qwen3", None),
        {"quantization": "sym_int8", "additional_config": {"quantize_lm_head": True}},
    ),
    "embedder": ("qwen3", None, {"runner": "pooling", "skip_tokenizer_init": False}),
    "gptq": ("qwen3", gptq(4, 128, True), {}),
    "auto-round's head": ("qwen3", with_auto_rounds_head, {}),
    "compressed-tensors' head": ("qwen3", ct("W4A16", ignore=()), {}),
    "mxfp4": ("gpt-oss", gpt_oss_mxfp4, {}),
    "vision": ("qwen3.5", tiny_vision_model, {"skip_tokenizer_init": False}),
    "without its vision": ("qwen3.5", tiny_vision_model, {"language_model_only": True}),
}


@pytest.mark.parametrize(
    "kind", cases(KINDS, slow_ones=["deepseek-v2", "deepseek-v3", "deepseek-v3 in int4", "vision"])
)
def test_against_the_bytes_that_are_loaded(kind, tmp_path, monkeypatch):
    family, writer, options = KINDS[kind]
    if writer is tiny_vision_model:
        writer(family, tmp_path)
    elif family in MOE_MODELS | HYBRIDS:
        model = tiny_model(family, tmp_path)
        if writer:
            writer(model, tmp_path)
    else:
        write(family, writer, tmp_path)
        tiny_processor().tokenizer.save_pretrained(tmp_path)
    memory, load = PeakMemory(least=0), ArcModelLoader.load_model

    def watched(*args, **kwargs):
        counted.append(footprint(kwargs["vllm_config"]).weight_bytes)
        with memory:
            model = load(*args, **kwargs)
        collect()
        tables = sum({b.data_ptr(): b.nbytes for b in model.buffers() if b.numel() > 1}.values())
        loaded.append(memory.total() - tables)
        return model

    counted, loaded, collect = [], [], gc.collect
    monkeypatch.setattr(ArcModelLoader, "load_model", watched)
    with eager(tmp_path, **options):
        # The rest is scales, zero points, and the padding of such narrow layers.
        assert 0.5 * loaded[0] < counted[0] <= loaded[0]
