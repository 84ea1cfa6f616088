"""The stored results, the manual's page and vLLM's registry are in step, and the log uses them."""

from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import transformers

from tests.sweep import registry, results
from tests.sweep.engine_tests import ENGINE_TESTS
from tests.sweep.particulars import AS_RELEASED, PARTICULARS
from vllm_arc.config import architectures
from vllm_arc.config.architectures import Outcome, Result

ROOT = Path(__file__).resolve().parents[2]
STORED = architectures.load()
AGAIN = "Run `make sweep ARGS=--failed`."


def test_every_architecture_has_a_result_and_none_is_a_fault():
    assert STORED.keys() == {*registry.text_generation_architectures(), *ENGINE_TESTS}, AGAIN
    assert results.complete(STORED) == STORED, AGAIN
    assert not [name for name, result in STORED.items() if result.outcome is Outcome.FAULT]
    assert all(result.detail for result in STORED.values() if result.outcome is not Outcome.MATCHES)


def test_the_page_is_that_of_the_stored_results():
    assert results.PAGE.read_text() == results.as_page(STORED), AGAIN


def test_the_tables_name_what_exists():
    assert {*PARTICULARS, *AS_RELEASED} <= {*registry.text_generation_architectures()}
    assert all(hasattr(transformers, name) for name in ENGINE_TESTS)
    assert all((ROOT / test).is_file() for test in ENGINE_TESTS.values())


def test_an_error_stays_text_in_its_cell():
    page = results.as_page({"A": Result(Outcome.FAULT, "a | `b` <c>")})
    assert "| `A` | a \\| \\`b\\` \\<c> |" in page


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("Qwen3ForCausalLM", None),
        ("BertModel", None),
        ("InternLM2ForCausalLM", "Transformers has no text-only model"),
        ("DeepseekV32ForCausalLM", "which has sparse latent attention"),
        ("NewForCausalLM", "no test runs this architecture"),
    ],
)
def test_the_log_names_a_model_that_is_not_confirmed(name, reason):
    with mock.patch.object(architectures.logger, "warning") as warning:
        architectures.warn_if_unconfirmed(SimpleNamespace(architectures=[name]))
    lines = [call.args[0] % call.args[1:] for call in warning.call_args_list]
    assert len(lines) == bool(reason)
    assert all(line.startswith(f"{name} has not been") and reason in line for line in lines)
