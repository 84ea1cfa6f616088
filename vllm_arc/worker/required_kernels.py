"""Lists the kernels that a loaded model can launch with its settings, for the self-test."""

from vllm.config import VllmConfig

from vllm_arc.config.recurrent import is_recurrent
from vllm_arc.device import current_device
from vllm_arc.layers.kernel_report import KernelReport
from vllm_arc.ops.kernel_lookup import instance_name, instances
from vllm_arc.ops.tensors import suffix
from vllm_arc.selftest.runner_examples import DRAFT_KERNELS


def required_kernels(report: KernelReport, config: VllmConfig) -> set[str]:
    """Returns the names of the layers' kernels, and of those of loading, fusion and the runner."""
    model, names = config.model_config, report.kernel_names()
    dtype = model.dtype
    # Whether these run depends on what is fused, and on how each tensor is aligned.
    names |= {k.name for op in ("rms_norm", "gated_activation") for k in instances(op, dtype)}
    names.add(instance_name("qk_norm_rope_kv_write", dtype))
    if instance_name("quantize_rows", dtype) in names:
        names.add(instance_name("rms_norm_int8", dtype))
    int4 = (k for op in ("gemv", "experts") for k in instances(op, dtype, format="int4", group=128))
    if any(kernel.name in names for kernel in int4):
        names.add(instance_name("search_int4", dtype))

    unused = {
        *(() if config.speculative_config else DRAFT_KERNELS),
        *(() if is_recurrent(model) else ["locate_states"]),
        *(() if config.cache_config.kv_offloading_size else ["copy_ranges"]),
        *(() if model.uses_mrope else ["axis_positions"]),
    }
    dtypes = None, suffix(dtype), "f32"
    for name, kernel in current_device().manifest.kernels.items():
        if (
            kernel.family == "runner"
            and name not in unused
            and kernel.variant.get("dtype") in dtypes
        ):
            names.add(name)
    return names
