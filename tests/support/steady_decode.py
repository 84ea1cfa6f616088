"""Compares the runner's short path for steady decode steps with vLLM's general one."""

from unittest import mock

from vllm import SamplingParams

from tests.support.engines import model_runner, random_prompts
from vllm_arc.worker.steady_decode import SteadyDecode

_SETTINGS = (
    {"temperature": 0},
    {"temperature": 0.8, "seed": 1, "top_k": 20, "top_p": 0.9, "presence_penalty": 1.0},
    {"temperature": 0, "min_tokens": 5, "logit_bias": {7: 1.0}},
    {"temperature": 1.0, "seed": 2},
)


def coming_and_going(llm, shared_tokens=34):
    """Serves four requests with a shared prefix. They arrive and finish at different steps, and the
    third is aborted. Returns the last output of each."""
    engine, outputs, step = llm.llm_engine, {}, 0
    shared, *endings = random_prompts(shared_tokens, 1, 9, 30, 13, seed=4)
    requests = zip(endings, (40, 30, 99, 26), _SETTINGS, strict=True)
    arrivals = dict(zip((0, 6, 7, 19), requests, strict=True))
    while step <= max(arrivals) or engine.has_unfinished_requests():
        if step in arrivals:
            ending, length, settings = arrivals[step]
            params = SamplingParams(max_tokens=length, logprobs=2, ignore_eos=True, **settings)
            engine.add_request(str(step), {"prompt_token_ids": shared + ending}, params)
        if step == 31:
            engine.abort_request(["7"])
        outputs |= {output.request_id: output for output in engine.step()}
        step += 1
    return [outputs[name] for name in sorted(outputs)]


def assert_steady_decode_changes_nothing(llm, serve=coming_and_going):
    """Checks that `serve(llm)` takes the short path, and gives the same bits without it."""
    runner, replies = model_runner(llm), []
    for allowed in (False, runner.allows_steady_decode):
        assert llm.reset_prefix_cache()
        with (
            mock.patch.object(runner, "allows_steady_decode", allowed),
            mock.patch.object(
                SteadyDecode, "execute", autospec=True, side_effect=SteadyDecode.execute
            ) as execute,
        ):
            outputs = serve(llm)
        assert execute.called == bool(replies)
        replies.append([(o.outputs[0].token_ids, o.outputs[0].logprobs) for o in outputs])
    assert replies[0] == replies[1]
    return outputs
