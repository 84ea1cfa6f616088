"""Lists the launches that real engines plan for a card, at the widths of real models."""

import contextlib
from types import SimpleNamespace

import torch
import transformers

from benchmarks.serving import LLAMA_8B
from tests.support import devices
from tests.support.engines import engine, generate, model_runner
from tools.estimate.models import MODELS, unread_weights
from vllm_arc.device import current_device, use_device
from vllm_arc.device.base import Device
from vllm_arc.device.cpu import CpuDevice
from vllm_arc.selftest import checks

_DENSE = LLAMA_8B | {"num_hidden_layers": 1, "tie_word_embeddings": True}
_HYBRID = MODELS["Qwen3.5-35B-A3B"].config | {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "tie_word_embeddings": True,
}
_DRAFTS = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}
ENGINES = {
    "dense-int4": (_DENSE, {"quantization": "sym_int4"}),
    "hybrid-moe-int4": (_HYBRID, {"quantization": "sym_int4", "kv_cache_dtype": "fp8"}),
    "dense-drafts": (_DENSE, {"speculative_config": _DRAFTS}),
    "hybrid-moe": (_HYBRID, {}),
}
# Each batch of prompts, by their lengths. They lie on both sides of where the plans change.
_BATCHES = [(1,), (3, 4), (9,) * 9, (17,), (33,) * 17, (128,), (129, 5), (2100, *[2] * 40)]


class PlanningDevice(CpuDevice):
    """Records launches. Only the runner's kernels execute, so that an engine advances."""

    dense_gemv_rows = Device.dense_gemv_rows

    def __init__(self, card):
        super().__init__("auto")
        self.card = card
        self.planned = set()  # of (kernel, work-groups, work-items)
        self.tested = set()  # the same, by the self-test

    def pass_check(self, check, run=checks.run):
        """Nothing computes a check's answers here."""
        planned, self.planned = self.planned, self.tested
        run(check)
        self.planned = planned
        return checks.Result(check.family, check.name, 0.0, None)

    def load(self, info):
        cpu = devices.get("generic")

        def launch(groups, work_items, /, **arguments):
            if groups:
                self.planned.add((info.name, groups, work_items))
            if info.family == "runner":
                subgroups = work_items // self.manifest.subgroup_size
                widened = subgroups * cpu.manifest.subgroup_size
                cpu.kernels[info.name].launch(groups, widened, **arguments)

        return SimpleNamespace(launch=launch)

    def matmul(self, x, weight, bias, out=None):
        return x.new_zeros(*x.shape[:-1], len(weight)) if out is None else out

    def int8_matmul(self, x, weight):
        return x.new_zeros(len(x), len(weight), dtype=torch.int32)


@contextlib.contextmanager
def planning_for(card):
    before = current_device()
    use_device(device := PlanningDevice(card))
    try:
        yield device
    finally:
        use_device(before)


def serve(name, directory):
    config, options = ENGINES[name]
    transformers.AutoConfig.for_model(**config, dtype="bfloat16").save_pretrained(directory)
    sizes = {"max_model_len": 4096, "max_num_seqs": 64, "max_num_batched_tokens": 2048}
    started = engine(
        directory,
        load_format="dummy",
        kv_cache_memory_bytes=512 << 20,
        enable_prefix_caching=False,
        compilation_config={"cudagraph_mode": "NONE"},
        **sizes,
        **options,
    )
    with contextlib.ExitStack() as stack:
        with unread_weights():
            llm = stack.enter_context(started)
        runner = model_runner(llm)
        assert runner.fusion_report.problem is None
        # Nothing has computed the logits, and a NaN among them would end its request.
        compute = runner.model.compute_logits
        runner.model.compute_logits = lambda *given: compute(*given).zero_()
        for lengths in _BATCHES:
            outputs = generate(llm, [[5] * length for length in lengths], max_tokens=3)
            assert all(len(output.outputs[0].token_ids) == 3 for output in outputs)
        sampled = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "min_p": 0.1, "logprobs": 2}
        if "speculative_config" in options:
            del sampled["min_p"]
        generate(llm, [[5], [6, 7]], max_tokens=2, presence_penalty=1.5, **sampled)
