"""The parsers and the drafter that suit a model.

One architecture can have several formats of tool call, so the chat template decides where it is
known. The parsers' names are those of vLLM's recipes and of its page on tool calling.
"""

import json
import re

from vllm.config import ModelConfig

from vllm_arc.cli.fit.source import Source
from vllm_arc.config.memory_footprint import has_mtp_layer

# By the start of the model_type, the tool and the reasoning parser of a family's chat models.
FAMILIES = {
    "qwen3_5": ("qwen3_coder", "qwen3"),
    "qwen3_next": ("hermes", None),
    "qwen3_vl": ("hermes", None),
    "qwen3": ("hermes", "qwen3"),
    "qwen2": ("hermes", None),
    "gpt_oss": ("openai", "openai_gptoss"),
    "gemma4": ("gemma4", "gemma4"),
    "glm4_moe": ("glm47", "glm45"),
    "nemotron_h": ("qwen3_coder", "nemotron_v3"),
    "granitemoehybrid": ("granite4", None),
    "granite": ("granite", None),
    "mistral": ("mistral", None),
    "ministral": ("mistral", None),
    "llama": ("llama3_json", None),
}
# The first of these that a template matches gives its tool parser.
TOOL_MARKS = {
    r"<\|channel\|>": "openai",
    r"<\|tool_call>": "gemma4",
    r"<arg_key>": "glm47",
    r"<function=.*<parameter=": "qwen3_coder",
    r"\[TOOL_CALLS\]": "mistral",
    r"^(?=.*<\|start_of_role\|>).*</tool_call>": "granite4",
    r"^(?=.*<\|start_of_role\|>).*tool_call": "granite",
    r"<tool_call>": "hermes",
    r"^(?=.*<\|start_header_id\|>).*ipython": "llama3_json",
}
_WITH_TESTED_MTP = ("qwen3_5", "glm4_moe_lite")
_DRAFTS = 3


def _parsers(model_type: str, template: str | None) -> tuple[str | None, str | None]:
    usual = (parsers for start, parsers in FAMILIES.items() if model_type.startswith(start))
    tools, reasoning = next(usual, (None, None))
    if template is None:
        return tools, reasoning
    marked = (name for mark, name in TOOL_MARKS.items() if re.search(mark, template, re.DOTALL))
    tools = next(marked, None)
    # A model that does not think may still have a template that strips thoughts from the history.
    if "<think>" in template.rpartition("add_generation_prompt")[2]:
        return tools, reasoning or ("qwen3" if model_type.startswith("qwen3") else "deepseek_r1")
    return tools, reasoning if "<|channel" in template else None


def parser_flags(model: ModelConfig, source: Source) -> list[str]:
    tools, reasoning = _parsers(model.hf_config.model_type, source.chat_template)
    flags = ["--enable-auto-tool-choice", "--tool-call-parser", tools] if tools else []
    return flags + (["--reasoning-parser", reasoning] if reasoning else [])


def drafter_flags(model: ModelConfig, source: Source) -> list[str]:
    """Returns the flags for the checkpoint's own MTP layer, or for Gemma 4's assistant."""
    settings: dict[str, object] = {"method": "mtp", "num_speculative_tokens": _DRAFTS}
    # A fine-tuned or quantized copy often keeps the layer in its config, but not its weights.
    layer = re.compile(rf"\bmtp\.|\.layers\.{model.hf_text_config.num_hidden_layers}\.")
    has_weights = not source.tensor_names or any(map(layer.search, source.tensor_names))
    is_tested = model.hf_config.model_type.startswith(_WITH_TESTED_MTP)
    if re.fullmatch(r"google/gemma-4-[\w-]+-it", source.name):
        settings["model"] = f"{source.name}-assistant"
    elif not (is_tested and has_mtp_layer(model) and has_weights):
        return []
    return ["--speculative-config", json.dumps(settings)]
