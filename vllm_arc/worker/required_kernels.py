"""Lists the kernels that a loaded model can launch with its settings, for the self-test."""

from vllm.config import VllmConfig

from vllm_arc.device import current_device
from vllm_arc.layers.kernel_report import KernelReport
from vllm_arc.ops.tensors import suffix
from vllm_arc.selftest.runner_examples import DRAFT_KERNELS


def required_kernels(report: KernelReport, config: VllmConfig) -> set[str]:
    """Returns the names of the layers' kernels, and of those of loading, fusion and the runner."""
    model, names = config.model_config, report.kernel_names()
    kind = suffix(model.dtype)
    # Whether these run depends on what is fused, and on how each tensor is aligned.
    names |= {f"{op}_{kind}_{run}" for op in ("rms_norm", "gated_activation") for run in (1, 8)}
    names.add(f"qk_norm_rope_kv_write_{kind}")
    if f"quantize_rows_{kind}" in names:
        names.add(f"rms_norm_int8_{kind}")
    if any(f"_int4_{kind}_g128_" in name for name in names):
        names.add(f"search_int4_{kind}")

    unused = {
        *(() if config.speculative_config else DRAFT_KERNELS),
        *(() if model.is_hybrid else ["locate_states"]),
        *(() if model.uses_mrope else ["axis_positions"]),
    }
    other_dtype = "_f16" if kind == "bf16" else "_bf16"
    for name, kernel in current_device().manifest.kernels.items():
        if kernel.family == "runner" and name not in unused and not name.endswith(other_dtype):
            names.add(name)
    return names
