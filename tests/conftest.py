import gc
import os
import re
from pathlib import Path
from unittest import mock

import pytest

from tests.support import devices
from vllm_arc.device import use_device

os.environ.update(
    VLLM_CACHE_ROOT=str(Path(__file__).resolve().parents[1] / "build" / "test-cache"),
    VLLM_HOST_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
    RAY_USAGE_STATS_ENABLED="0",
    VLLM_ARC_DEVICE="cpu",
    GLOO_SOCKET_IFNAME="lo",
    USE_HUB_KERNELS="0",  # the oracle is plain Transformers
)
# vLLM fixes its platform when it is first imported.
use_device(devices.get(devices.MAIN))


# Tests on the simulated cards, and those that share few kernels with the engines' tests.
_SECOND_GROUP = re.compile(
    r"simulated|test_server|test_first_start"
    r"|^tests/(cli|compilation|deploy|driver|parallel|plugin|runner)"
)
# Left to `make test-slow`, since a cheaper test covers most of what each of these does.
_SLOW = (
    # Several processes or real models
    r"parallel/test_engines.py::(?!test_a_flipped)|parallel/test_features.py",
    r"test_granite|test_a_short_load|script_on_stdin_with_two_engines",
    # Long prompts, and further shapes and formats
    r"test_8192_tokens|and_8192\[qwen3.5-(int4|moe)|every_length_up_to_200|test_forty_layers",
    r"test_head_sizes\[.*-(96|160|192|512)\b|beside_decodes\[qwen3\.5",
    r"auto-round-(zeros|8|as-)|quantized_latent_attention\[(awq|ct-w8a16)",
    r"in_one_batch\[qwen3\.5|test_formats\[(qwen3-turboquant_k8v4|qwen3.5-turboquant|gpt-oss-fp8)",
    r"test_bf16\[(deepseek|gemma4)|bytes_that_are_loaded\[(deepseek|vision)",
    # The stand-in cards, beyond a dense model on three of them
    r"an_engine_plans\[.*-(dense-drafts|hybrid)|test_every_shipped_kernel_as",
    r"test_each_card_of_the_table|test_each_generation\[(?!a770|b580|meteor-lake)",
    r"gpus_of_two_generations|users_process_sees_one\[cards[12]",
    # The simulated cards, beyond a part of each family of kernels
    r"test_every_shipped_kernel_is_executed|test_on_arc_machine_code|among_the_xmx_kernels",
    r"(reaches_every_kernel_of_the_model|close_to_the_best_scale)\[simulated",
    r"leave_no_trace\[simulated.*-[1-4]\]",
    r"kernels/.*\[simulated-\w+-f16|test_the_generic_kernels\[False-simulated-a770",
    r"test_a_joint_matrix_product\[.*torch.float16|test_estimate.py::test_the_command",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Building kernels and starting engines take most of the time, so tests that share them
    share a process. The two groups take about as long as each other."""
    for item in items:
        if re.search("|".join(_SLOW), item.nodeid) and not devices.REHEARSING:
            item.add_marker(pytest.mark.slow)
        second = _SECOND_GROUP.search(item.nodeid)
        item.add_marker(pytest.mark.xdist_group("second" if second else "first"))


@pytest.fixture(scope="session", autouse=True)
def models_are_inspected_in_this_process():
    """vLLM starts a process for each new architecture, which takes longer than most tests."""
    from vllm.model_executor.models import registry

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "_run_in_subprocess", lambda inspect: inspect())
        yield


@pytest.fixture(scope="session", autouse=True)
def imports_are_hidden_from_the_collector():
    """Each collection would walk them for a second. vLLM unfreezes them when an engine stops."""
    gc.freeze()
    with mock.patch("gc.freeze"), mock.patch("gc.unfreeze"):
        yield


@pytest.fixture(scope="module")
def main_device():
    with devices.using(devices.MAIN) as device:
        yield device


@pytest.fixture(scope="module", params=devices.ALL)
def each_device(request):
    with devices.using(request.param) as device:
        yield device
