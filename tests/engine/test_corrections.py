"""The sweep's trial of each architecture that needs code of ours which no other test reaches."""

import pytest

from tests.support.marks import slow
from tests.sweep import trial
from vllm_arc.config import architectures

pytestmark = pytest.mark.usefixtures("main_device")


@pytest.mark.parametrize(
    "name",
    [
        "Llama4ForCausalLM",  # chunked local attention, its own routing, weighted inputs
        "PhiMoEForCausalLM",  # the head's bias, LongRoPE's table
        "LagunaForCausalLM",  # a router's bias among the experts
        "Cohere2ForCausalLM",  # the length of its window
        slow("HrmTextForCausalLM"),  # prompts that cannot be chunked
        slow("ApertusForCausalLM"),  # an activation with parameters in bf16
        slow("DeepseekV3ForCausalLM"),  # implied settings
        slow("FlintForCausalLM"),  # through Transformers
        slow("Gemma3nForCausalLM"),  # embeddings for each layer
    ],
)
def test_a_trial_ends_as_the_stored_one_did(name, tmp_path):
    stored = architectures.load()[name]
    assert stored.outcome is architectures.Outcome.MATCHES
    assert trial.run(name, tmp_path) == stored
