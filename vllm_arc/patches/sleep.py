"""Patches vLLM's executor and engine loop for sleep mode, and for sleeping when idle.

The loop is the only thread that sees every request and every step. So an engine that falls asleep
and wakes there cannot race with a request: one that comes meanwhile waits in the loop's queue.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

from vllm.logger import init_logger
from vllm.outputs import RequestError
from vllm.v1.engine import EngineCoreRequestType, FinishReason
from vllm.v1.engine.core import EngineCore, EngineCoreProc, EngineHealthState
from vllm.v1.engine.core_client import InprocClient
from vllm.v1.executor.abstract import Executor
from vllm.v1.request import RequestStatus

from vllm_arc.config import additional_config
from vllm_arc.device import DeviceError
from vllm_arc.patches import metrics

logger = init_logger(f"vllm.{__name__}")

# The methods of both the executor and the engine core that touch the weights.
_ON_WEIGHTS = ("add_lora", "remove_lora", "pin_lora", "save_sharded_state")
# The calls of a client that end an idle spell, as requests do.
_ACTIVITY = (*_ON_WEIGHTS, "collective_rpc", "compute_weight_checksums", "wake_up")


def _raising_the_workers_problem(method: Callable[..., None]) -> Callable[..., None]:
    """vLLM ignores what a worker's sleep() and wake_up() return. Ours return why they failed."""

    def checked(executor: Any, *args: Any, **kwargs: Any) -> None:
        call = executor.collective_rpc

        def raising(*args: Any, **kwargs: Any) -> None:
            if problem := next(filter(None, call(*args, **kwargs)), None):
                raise DeviceError(problem)

        executor.collective_rpc = raising
        try:
            method(executor, *args, **kwargs)
        finally:
            del executor.collective_rpc

    return checked


def _only_with_weights(method: Callable[..., Any]) -> Callable[..., Any]:
    def checked(executor: Any, *args: Any, **kwargs: Any) -> Any:
        if "weights" in executor.sleeping_tags:
            raise DeviceError(f"The engine is asleep. Wake it up before {method.__name__}.")
        return method(executor, *args, **kwargs)

    return checked


def _drain_before_a_pause_in_process() -> None:
    """Ends the steps that were scheduled ahead, which with a host tier still hold pages.

    An engine in the caller's process has no loop to do that. vLLM does it for only some pauses, and
    drops those steps' tokens. Here the caller's next steps return them.
    """
    pause, finish = EngineCore.pause_scheduler, EngineCore._finish_pause
    get_output = InprocClient.get_output

    @functools.wraps(pause)
    def keeping_outputs(core: Any, *args: Any, **kwargs: Any) -> Any:
        step, kept = core.step_fn, vars(core).setdefault("arc_kept_outputs", [])

        def step_and_keep() -> tuple[None, bool]:
            by_client, executed = step()
            kept.extend(one for one in (by_client or {}).values() if one.outputs)
            return None, executed

        core.step_fn = step_and_keep
        try:
            return pause(core, *args, **kwargs)
        finally:
            core.step_fn = step

    def drain_and_finish(core: Any, *args: Any, **kwargs: Any) -> None:
        has_loop = isinstance(core, EngineCoreProc)
        while not has_loop and (core.batch_queue or core.scheduler.has_requests()):
            core.post_step(core.step_fn()[1])
        finish(core, *args, **kwargs)

    def kept_or_new(client: Any) -> Any:
        kept = getattr(client.engine_core, "arc_kept_outputs", None)
        return kept.pop(0) if kept else get_output(client)

    EngineCore.pause_scheduler, EngineCore._finish_pause = keeping_outputs, drain_and_finish
    InprocClient.get_output = kept_or_new


def _resuming_after_a_failure(sleep: Callable[..., Any]) -> Callable[..., Any]:
    """vLLM pauses the scheduler before the workers sleep, and would leave it so if they cannot."""

    @functools.wraps(sleep)
    def guarded(core: Any, *args: Any, **kwargs: Any) -> Any:
        undo = (lambda: None) if core.is_scheduler_paused() else core.resume_scheduler
        try:
            future = sleep(core, *args, **kwargs)
        except RuntimeError:
            undo()
            raise
        if future:  # the requests that are running finish first
            future.add_done_callback(lambda done: done.exception() and undo())
        return future

    return guarded


def _is_dozing(core: Any) -> bool:
    """Returns whether the engine is asleep but takes requests. An explicit sleep pauses it."""
    return core.model_executor.is_sleeping and not core.is_scheduler_paused()


def _wake(core: Any) -> None:
    """Wakes a dozing engine, or else fails the requests that wait for it."""
    try:
        core.model_executor.wake_up()
    except DeviceError as problem:
        logger.error("%s", problem)
        error = RequestError("engine_asleep", str(problem), retryable=True)  # becomes a 503
        for request in core.scheduler.finish_requests(None, RequestStatus.FINISHED_ERROR):
            core._send_finish_outputs_to_client(
                [request.request_id], request.client_index, FinishReason.ERROR, error
            )


class _IdleTimer:
    """Has the loop put its engine to sleep, once the idle time has passed without a stop()."""

    def __init__(self, core: Any) -> None:
        self._core, self._setting = core, additional_config.idle_sleep(core.vllm_config)
        self._timer: threading.Timer | None = None

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def restart(self) -> None:
        self.stop()
        if self._setting:
            timer = threading.Timer(60 * self._setting.minutes, lambda: self._ring(timer))
            self._timer, timer.daemon = timer, True
            timer.start()

    def _ring(self, timer: threading.Timer) -> None:
        self._core._idle_state_callbacks.append(lambda _: self._fall_asleep(timer))
        self._core.input_queue.put_nowait((EngineCoreRequestType.WAKEUP, None))

    def _fall_asleep(self, timer: threading.Timer) -> None:
        core = self._core
        if timer is not self._timer or not self._setting or core.is_sleeping():
            return
        logger.info("Idle for %g minutes, so it sleeps until a request.", self._setting.minutes)
        try:
            # Prefixes in host RAM stay valid. The server mirrors the image cache, so it stays too.
            core._reset_caches(reset_connector=False, reset_mm_cache=False)
            core.model_executor.sleep(self._setting.level)
        except RuntimeError as error:
            logger.warning("%s", error)


def _idle_timer(core: Any) -> _IdleTimer:
    if not hasattr(core, "arc_idle_timer"):
        core.arc_idle_timer = _IdleTimer(core)
    return core.arc_idle_timer


def _sleep_when_idle() -> None:
    wait, handle = EngineCoreProc._process_input_queue, EngineCoreProc._handle_client_request
    probe, start_in_process = EngineCoreProc.check_health_generate, InprocClient.__init__

    def wait_for_work(core: Any) -> None:
        timer = _idle_timer(core)
        if not core.has_work():
            timer.restart()
        wait(core)
        timer.stop()
        if _is_dozing(core) and core.scheduler.has_unfinished_requests():
            _wake(core)

    def handle_call(core: Any, kind: Any, message: Any) -> None:
        name, arguments = message[2:] if kind == EngineCoreRequestType.UTILITY else (None, ())
        is_activity = name in _ACTIVITY and list(arguments) != [metrics.METHOD]
        if is_activity and name != "wake_up" and _is_dozing(core):
            _wake(core)
        handle(core, kind, message)
        if is_activity:
            _idle_timer(core).restart()

    def without_a_loop(client: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        if additional_config.idle_sleep(vllm_config):
            raise ValueError(
                "vllm-arc does not serve sleep_after_minutes for an engine in the caller's own "
                "process. Call LLM.sleep(), or set VLLM_ENABLE_V1_MULTIPROCESSING=1."
            )
        start_in_process(client, vllm_config, *args, **kwargs)

    EngineCoreProc._process_input_queue = wait_for_work
    EngineCoreProc._handle_client_request = handle_call
    # A load balancer would never again send a request to an engine that says it is not ready.
    EngineCoreProc.check_health_generate = lambda core: (
        EngineHealthState.OK if _is_dozing(core) else probe(core)
    )
    InprocClient.__init__ = without_a_loop


@functools.cache
def apply() -> None:
    Executor.sleep = _raising_the_workers_problem(Executor.sleep)
    Executor.wake_up = _raising_the_workers_problem(Executor.wake_up)
    EngineCore.sleep = _resuming_after_a_failure(EngineCore.sleep)
    for name in _ON_WEIGHTS:
        setattr(Executor, name, _only_with_weights(getattr(Executor, name)))
    _drain_before_a_pause_in_process()
    _sleep_when_idle()
