"""Runs one architecture's tiny model through the engine, and says how that ended."""

import json
import re
import traceback

import torch
from safetensors.torch import load_file, save_file

from tests.support.engines import engine, model_runner, random_prompts
from tests.support.parity import ask, errors
from tests.sweep import registry, tiny_models
from tests.sweep.particulars import AS_RELEASED
from vllm_arc.config.architectures import Outcome, Result

# One is longer than the windows and than a step, so prefill is chunked and mixed.
PROMPT_LENGTHS, NEW_TOKENS = (3, 70), 8
# These are tighter than the engine tests' limits, since a right run has a mean error near 0.001.
MEAN_ERROR, WORST_ERROR = 0.005, 0.05
# Where two experts nearly tie, rounding may choose the other, and then a set of prompts is far
# beyond those limits. A wrong layer shows with every set, so a mixture may try several.
_SETS_FOR_A_MIXTURE = 20
_OPTIONS = {
    "dtype": "float16",
    "tokenizer_mode": "hf",  # there is no tokenizer, and some models' own modes insist on one
    "max_model_len": 256,
    "max_num_seqs": 2,
    "max_num_batched_tokens": 48,
    "kv_cache_memory_bytes": 16 << 20,
    # The first step is eager, the second is a piecewise graph, and decode steps are whole graphs.
    "compilation_config": {
        "prefill_cudagraph_capture_token_sizes": [32],
        "decode_cudagraph_capture_request_sizes": [2],
    },
}
_REFUSAL = re.compile(r"vllm-arc(?: does not serve|'s attention cannot serve this model:) (.*)")


def _one_line(error):
    traceback.print_exception(error)
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"


def _save_tiny_model(architecture, directory):
    """Returns the model that it saved, to compare the engine with."""
    kind = registry.transformers_class(architecture)
    model = tiny_models.random_model(kind, tiny_models.tiny_config(kind, architecture))
    model.save_pretrained(directory)
    if convert := AS_RELEASED.get(architecture):
        path = directory / "model.safetensors"
        save_file(dict(convert(name, t.clone()) for name, t in load_file(path).items()), path)
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"architectures": [architecture]}))
    return model


def _as_oracle(model):
    def forward(tokens):
        options = {}
        if getattr(model.config, "prefix_lm", False):  # its prompt attends to itself both ways
            is_prompt = torch.arange(tokens.shape[1]) < tokens.shape[1] - NEW_TOKENS
            options["token_type_ids"] = is_prompt.long()[None]
        return model(tokens, use_cache=False, **options)

    return forward


def _agrees(llm, model):
    for seed in range(_SETS_FOR_A_MIXTURE if llm.model_config.is_moe else 1):
        replies = ask(llm, random_prompts(*PROMPT_LENGTHS, seed=seed), NEW_TOKENS)
        found = errors(replies, _as_oracle(model))
        if found.mean <= MEAN_ERROR and found.worst.max() <= WORST_ERROR:
            return True
    return False


def _limits(runner):
    """Says which parts of the default path the engine has done without."""
    whole_graphs = runner.compilation_config.decode_cudagraph_capture_request_sizes
    problems = {
        "unfused": runner.fusion_report.problem,
        "without graphs": runner.cudagraph_manager.problem,
        "piecewise graphs only": not whole_graphs,
    }
    return ", ".join(what for what, problem in problems.items() if problem)


def run(architecture, directory, **options):
    try:
        model = _save_tiny_model(architecture, directory)
    except Exception as error:
        return Result(Outcome.UNCONFIRMED, f"no tiny model could be built ({_one_line(error)})")
    try:
        with engine(directory, **_OPTIONS | options) as llm:
            agrees, limits = _agrees(llm, model), _limits(model_runner(llm))
    except Exception as error:
        summary, refusal = _one_line(error), _REFUSAL.search(str(error))
        if refusal and isinstance(error, ValueError):
            return Result(Outcome.REFUSED, re.split(r"\. |\.$|, as model\.", refusal[1])[0])
        return Result(Outcome.FAULT, summary)
    if not agrees:
        return Result(Outcome.FAULT, "its log-probabilities differ from Transformers'")
    return Result(Outcome.MATCHES, limits)
