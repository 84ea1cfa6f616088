"""The architectures that the sweep covers, and their classes in Transformers."""

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from vllm.model_executor.models import registry

# In lower case, because some checkpoints write MoE where Transformers has Moe.
_CLASS_NAMES = {name.lower(): name for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()}


def text_generation_architectures():
    """Those with code of their own in vLLM, and those that it runs through Transformers."""
    through_transformers = (
        name
        for name, (_, wrapper) in registry._TRANSFORMERS_SUPPORTED_MODELS.items()
        if wrapper in ("TransformersForCausalLM", "TransformersMoEForCausalLM")
    )
    return sorted({*registry._TEXT_GENERATION_MODELS, *through_transformers}, key=alphabetical)


def alphabetical(name):
    return name.lower(), name


def is_in_transformers(architecture):
    return architecture.lower() in _CLASS_NAMES


def transformers_class(architecture):
    return getattr(transformers, _CLASS_NAMES[architecture.lower()])
