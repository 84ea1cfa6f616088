"""Patches the engine so that a bad request or call fails alone, and never leaves it hanging."""

import contextlib
import functools
import signal
import threading
from collections.abc import Iterator
from typing import Any

from vllm import SamplingParams
from vllm.v1.engine.core_client import InprocClient
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.engine.llm_engine import LLMEngine

from vllm_arc.config import sampling_params


def _validate_sampling_params_on_arrival() -> None:
    """Adds our checks of sampling parameters to vLLM's, before a request is queued.

    The platform's validate_request() hook would not do, because it is not told the model's end
    tokens.
    """
    original = InputProcessor._validate_params

    @functools.wraps(original)
    def validate_params(processor: Any, params: Any, supported_tasks: Any) -> Any:
        if isinstance(params, SamplingParams):
            end_tokens: set[int] = set()
            if params.min_tokens:
                fields, probe = processor.generation_config_fields, SamplingParams()
                probe.update_from_generation_config(fields, processor.renderer.get_eos_token_id())
                end_tokens = probe.all_stop_token_ids
            sampling_params.check(params, end_tokens)
        return original(processor, params, supported_tasks)

    InputProcessor._validate_params = validate_params


def _load_lora_on_arrival() -> None:
    """Loads a request's LoRA adapter before the request is queued, in an in-process engine.

    LLM() would load it within a step, where a bad adapter can only end the request with an error.
    Loading it first makes generate() raise, with the cause.
    """
    original = LLMEngine._register_lora

    @functools.wraps(original)
    def register_lora(engine: Any, lora_request: Any) -> None:
        is_new = lora_request.lora_int_id not in engine._lora_adapters
        if (
            is_new
            and isinstance(engine.engine_core, InprocClient)
            and not lora_request.load_inplace
        ):
            engine.engine_core.add_lora(lora_request)
        original(engine, lora_request)

    add_lora = LLMEngine.add_lora

    @functools.wraps(add_lora)
    def add_lora_once(engine: Any, lora_request: Any) -> bool:
        known = dict(engine._lora_adapters)
        original(engine, lora_request)
        try:
            return engine.engine_core.add_lora(lora_request)
        except Exception:
            engine._lora_adapters = known  # so that the id is free for a corrected adapter
            raise

    LLMEngine._register_lora, LLMEngine.add_lora = register_lora, add_lora_once


@contextlib.contextmanager
def _first_interrupt_deferred() -> Iterator[None]:
    """Defers Ctrl-C to the end of the context. A second Ctrl-C takes effect at once."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    if not on_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    pressed = []

    def note(*_: object) -> None:
        pressed.append(signal.signal(signal.SIGINT, signal.default_int_handler))

    signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if pressed:
        raise KeyboardInterrupt


def _stop_after_a_failed_step() -> None:
    """Makes an in-process engine refuse further steps once one has raised.

    The scheduler would wait for ever for that step's result, and the worker's state is unknown. An
    engine in its own process dies instead.
    """
    original = LLMEngine.step

    @functools.wraps(original)
    def step(engine: Any) -> Any:
        if not isinstance(engine.engine_core, InprocClient):
            return original(engine)
        if failure := getattr(engine, "_failed_step", None):
            raise RuntimeError(f"This engine stopped when a step raised {failure}. Make a new LLM.")
        with _first_interrupt_deferred():
            try:
                return original(engine)
            except BaseException as error:
                engine._failed_step = repr(error)
                raise

    LLMEngine.step = step


@functools.cache
def apply() -> None:
    """Applies every patch of this module, once per process."""
    _validate_sampling_params_on_arrival()
    _load_lora_on_arrival()
    _stop_after_a_failed_step()
