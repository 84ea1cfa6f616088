"""vLLM's schedulers, made to fail a request that the worker cannot serve, and to keep the tokens of
an image in one step where they attend to each other."""

from collections.abc import Iterable
from typing import Any

from vllm.logger import init_logger
from vllm.outputs import RequestError
from vllm.v1.attention.backends.utils import compute_mm_prefix_ranges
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

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._has_spans = self.vllm_config.model_config.is_mm_prefix_lm
        if self._has_spans:
            self.pp_microbatch_cap = None  # it could keep every step smaller than a span

    def _spans(self, features: Iterable[Any]) -> list[tuple[int, int]]:
        """Returns the first and the last position of each bidirectional span of these inputs."""
        return compute_mm_prefix_ranges([list(features)])[0] if self._has_spans else []

    def _media_problem(self, request: Any) -> str | None:
        """Returns why the request's images or other media can never be scheduled."""
        media, drafts = (
            self.vllm_config.model_config.multimodal_config,
            self.vllm_config.speculative_config,
        )
        for name in {feature.modality for feature in request.mm_features}:
            if not (media.get_limit_per_prompt(name) or media.is_mm_embeds_enabled(name)):
                return f"This model has started without {name} input. The start-up log says why."
        longest = max(
            (last + 1 - first for first, last in self._spans(request.mm_features)), default=0
        )
        settings, spare = (
            self.scheduler_config,
            drafts.max_num_new_slots_for_drafting if drafts else 0,
        )
        for option, limit in (
            ("max-num-batched-tokens", settings.max_num_batched_tokens - spare),
            ("max-num-scheduled-tokens", self.max_num_scheduled_tokens),
            ("long-prefill-token-threshold", settings.long_prefill_token_threshold or longest),
        ):
            if longest > limit:
                return (
                    f"An image's {longest} tokens attend to each other, so they need one step, but "
                    f"a step takes {limit}. Start the server with a larger --{option}."
                )
        return None

    def add_request(self, request: Any) -> None:
        super().add_request(request)
        if request.has_encoder_inputs and (problem := self._media_problem(request)):
            logger.error("Request %s: %s", request.request_id, problem)
            error = RequestError("validation_error", problem)
            self.grammar_compile_error_reqs[request.request_id] = error

    def _try_schedule_encoder_inputs(
        self, request: Any, num_computed_tokens: int, num_new_tokens: int, *args: Any, **kwargs: Any
    ) -> Any:
        """Ends the request's step before a span that it would cut.

        vLLM's --disable-chunked-mm-input would keep a whole video together, not each of its frames.
        """
        end = num_computed_tokens + num_new_tokens
        cut = (
            f for f in request.mm_features if 0 < end - f.mm_position.offset < f.mm_position.length
        )
        for first, last in self._spans(cut):
            if first < end <= last:
                num_new_tokens = max(first - num_computed_tokens, 0)
        if request.request_id in self.grammar_compile_error_reqs:
            num_new_tokens = 0
        return super()._try_schedule_encoder_inputs(
            request, num_computed_tokens, num_new_tokens, *args, **kwargs
        )

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        output, is_cache_suspect = model_runner_output, False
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
                    is_cache_suspect = True
        results = super().update_from_output(scheduler_output, output)
        if is_cache_suspect:  # only now, or the failed request would still offload its last blocks
            self.reset_connector_cache()
        return results


class AsyncScheduler(Scheduler, async_scheduler.AsyncScheduler):
    """Does the same under asynchronous scheduling."""
