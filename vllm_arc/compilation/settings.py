"""vLLM's compilation settings, as they apply to our backend and our graphs."""

from bisect import bisect_left

from vllm.config import CompilationMode, CUDAGraphMode, VllmConfig
from vllm.config.vllm import OptimizationLevel
from vllm.logger import init_logger
from vllm.platforms import current_platform

from vllm_arc.device import current_device

logger = init_logger(f"vllm.{__name__}")

# The sizes of whole graphs in requests, and of piecewise graphs in tokens. A padded row costs as
# much as a real one in a GEMM that is not bound by memory, so the steps between them stay small.
_GPU_BUCKETS = (
    (1, 2, 4, *range(8, 128, 8), *range(128, 193, 16), 224, 256),
    (16, 32, 48, 64, *range(96, 384, 32), 384, 448, *range(512, 1025, 128)),
)
_CPU_BUCKETS = (1, 2, 4), ()
_ALWAYS_CAPTURED = 64, 128  # requests and tokens
# The host launches one layer of an eager step in about this time. A token takes about this many
# FLOP in a layer for each square of the hidden size, in dense and in MoE models.
_EAGER_LAYER_SECONDS, _LAYER_OPERATIONS = 1e-3, 26


def _default_buckets(config: VllmConfig) -> list[tuple[int, ...]]:
    """Returns the default sizes of whole and of piecewise graphs.

    They end with the first whose step takes the card longer than its launches take the host. Past
    that, a graph would only add padding, memory and start-up time.
    """
    device, hidden = current_device(), config.model_config.get_hidden_size()
    rate = device.matmul_rate * config.parallel_config.tensor_parallel_size
    tokens = _EAGER_LAYER_SECONDS * rate / (_LAYER_OPERATIONS * max(hidden, 1) ** 2)
    limits = tokens / (1 + config.num_speculative_tokens), tokens
    return [
        sizes[: bisect_left(sizes, max(limit, least)) + 1]
        for sizes, limit, least in zip(
            _GPU_BUCKETS if device.is_gpu else _CPU_BUCKETS, limits, _ALWAYS_CAPTURED, strict=True
        )
    ]


def _buckets(
    defaults: tuple[int, ...], chosen: list[int] | None, most: int | None, limit: int
) -> list[int]:
    """Returns the `chosen` capture sizes or else the defaults, capped at `most` and `limit`."""
    sizes = defaults if chosen is None else chosen
    if any(size < 1 for size in sizes):
        raise ValueError(f"Graph capture sizes must be positive, not {list(sizes)}.")
    limit = limit if most is None else min(limit, most)
    return sorted({min(size, limit) for size in sizes} - {0})


def _choose_buckets(config: VllmConfig, mode: CUDAGraphMode) -> None:
    settings, scheduler = config.compilation_config, config.scheduler_config
    decode, mixed = _default_buckets(config)
    if settings.cudagraph_capture_sizes:
        decode = mixed = tuple(settings.cudagraph_capture_sizes)
    if config.model_config.is_encoder_decoder:
        # A step with a prompt also has the encoder's outputs, and so runs eagerly.
        settings.prefill_cudagraph_capture_token_sizes = []
    tokens = min(
        settings.max_cudagraph_capture_size or scheduler.max_num_batched_tokens,
        scheduler.max_num_batched_tokens,
        scheduler.max_num_seqs * config.model_config.max_model_len,
    )
    # For chunked local attention, as in Llama 4, the host makes new page tables at every step.
    if config.model_config.attention_chunk_size:
        settings.decode_cudagraph_capture_request_sizes = []
    settings.decode_cudagraph_capture_request_sizes = _buckets(
        decode if mode.has_full_cudagraphs() else (),
        settings.decode_cudagraph_capture_request_sizes,
        settings.max_decode_cudagraph_capture_requests,
        min(scheduler.max_num_seqs, tokens // (1 + config.num_speculative_tokens)),
    )
    settings.prefill_cudagraph_capture_token_sizes = _buckets(
        mixed if mode.mixed_mode() != CUDAGraphMode.NONE else (),
        settings.prefill_cudagraph_capture_token_sizes,
        settings.max_prefill_cudagraph_capture_tokens,
        tokens,
    )


def apply(config: VllmConfig) -> None:
    """Resolves the compilation mode and the capture sizes. A second call changes nothing."""
    settings, model = config.compilation_config, config.model_config
    # An embedding model has no decode steps, which are what fusion and graphs are for.
    plain = (
        model is None
        or model.runner_type == "pooling"
        or config.optimization_level == OptimizationLevel.O0
    )
    ours = current_platform.get_compile_backend()
    if settings.backend not in (ours, "eager"):
        logger.warning("vllm-arc has its own compile backend; %r is ignored.", settings.backend)
    unfused = plain if settings.mode is None else settings.mode == CompilationMode.NONE
    settings.mode = CompilationMode.NONE if unfused else CompilationMode.DYNAMO_TRACE_ONCE
    settings.backend = ours
    for option in ("compile_mm_encoder", "cudagraph_mm_encoder"):
        if getattr(settings, option):
            logger.info("vllm-arc runs image and audio encoders eagerly, so it ignores %s.", option)
            setattr(settings, option, False)

    mode = settings.cudagraph_mode
    if model is None or model.enforce_eager or model.runner_type == "pooling":
        settings.decode_cudagraph_capture_request_sizes = []
        settings.prefill_cudagraph_capture_token_sizes = []
    elif mode is None:
        _choose_buckets(config, CUDAGraphMode.NONE if plain else CUDAGraphMode.FULL_AND_PIECEWISE)
    else:
        _choose_buckets(config, mode)
    # vLLM allows piecewise graphs only with Inductor, so its own mode stays NONE. Our runner
    # captures whatever the two lists of sizes name.
    settings.cudagraph_mode = CUDAGraphMode.NONE
