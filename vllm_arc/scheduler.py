"""vLLM's schedulers, with one addition: they fail a request when the worker says so."""

from typing import Any

from vllm.logger import init_logger
from vllm.outputs import RequestError
from vllm.v1.core.sched import async_scheduler, scheduler

logger = init_logger(f"vllm.{__name__}")

NAN_MESSAGE = (
    "The model's logits were NaN, so the request was stopped. With --dtype float16, try bfloat16; "
    "if it keeps happening, run `vllm-arc selftest`."
)
# The worker reports its other failures as these negative counts of NaN logits.
NO_TOKEN_LEFT, ADAPTER_FAILED = -1, -2
# The server answers a validation error with a 400.
_ERRORS = {
    NO_TOKEN_LEFT: RequestError(
        "validation_error",
        "This request's constraints leave no token to choose. Loosen allowed_token_ids, bad_words, "
        "logit_bias, min_tokens or the structured output, which contradict each other.",
    ),
    ADAPTER_FAILED: RequestError(
        "validation_error", "This request's LoRA adapter could not be loaded; the log says why."
    ),
}


class Scheduler(scheduler.Scheduler):
    """Ends a request with an error when the worker reports a failure in `num_nans_in_logits`."""

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        output = model_runner_output
        for request_id, nans in (output.num_nans_in_logits or {}).items():
            if nans and request_id in self.requests:
                error = _ERRORS.get(nans) or RequestError("nan_logits", NAN_MESSAGE)
                logger.error("Request %s: %s", request_id, error.message)
                output.sampled_token_ids[output.req_ids.index(request_id)] = []
                output.prompt_logprobs_dict.pop(request_id, None)
                output.prompt_token_id_logprobs_dict.pop(request_id, None)
                # Despite its name, this lists the requests to fail at the end of the update.
                self.grammar_compile_error_reqs[request_id] = error
                # The request's KV blocks may be wrong and must not be reused as a prefix. A sliding
                # window may have freed some of them already, so the whole prefix cache goes.
                if nans != NO_TOKEN_LEFT:
                    self.kv_cache_manager.evict_blocks(set(range(self.kv_cache_config.num_blocks)))
        return super().update_from_output(scheduler_output, output)


class AsyncScheduler(Scheduler, async_scheduler.AsyncScheduler):
    """Does the same under asynchronous scheduling."""
