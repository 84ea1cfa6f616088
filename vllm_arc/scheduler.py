"""vLLM's schedulers, with one addition: a request whose logits hold NaN fails."""

from typing import Any

from vllm.logger import init_logger
from vllm.outputs import RequestError
from vllm.v1.core.sched import async_scheduler, scheduler

logger = init_logger(f"vllm.{__name__}")

NAN_MESSAGE = (
    "The model's logits were NaN, so the request was stopped. With --dtype float16, try bfloat16; "
    "if it keeps happening, run `vllm-arc selftest`."
)


class Scheduler(scheduler.Scheduler):
    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        output = model_runner_output
        for request_id, nans in (output.num_nans_in_logits or {}).items():
            if nans and request_id in self.requests:
                logger.error("Request %s: %s", request_id, NAN_MESSAGE)
                output.sampled_token_ids[output.req_ids.index(request_id)] = []
                output.prompt_logprobs_dict.pop(request_id, None)
                output.prompt_token_id_logprobs_dict.pop(request_id, None)
                # Despite its name, this lists the requests to fail at the end of the update.
                self.grammar_compile_error_reqs[request_id] = RequestError(
                    "nan_logits", NAN_MESSAGE
                )
                # Its pages may hold NaN, also those that a sliding window has already let go.
                self.kv_cache_manager.evict_blocks(set(range(self.kv_cache_config.num_blocks)))
        return super().update_from_output(scheduler_output, output)


class AsyncScheduler(Scheduler, async_scheduler.AsyncScheduler):
    pass
