"""The manual's commands are what `vllm-arc fit` prints, and pass the checks of a start."""

import json
import re
import shlex
from dataclasses import replace

import pytest

from tests.support.published_shapes import SHAPES, describe
from tests.test_docs import PAGES
from vllm_arc import cli
from vllm_arc.cli.fit import DESKTOP_GIB, plan
from vllm_arc.cli.fit.planned_card import planning_for
from vllm_arc.config.memory_footprint import footprint
from vllm_arc.device import host_memory
from vllm_arc.device.cards import DISCRETE

GIB = 1 << 30
TEXT = "".join(
    page.read_text().replace("\\\n", " ")
    for page in PAGES
    if page.name in ("quick-start.md", "recipes.md")
)
COMMANDS = re.findall(r"^(?:# vllm-arc (fit .*)\n)?vllm serve (.*)", TEXT, re.MULTILINE)


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    for name in SHAPES:
        describe(name, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(host_memory, "available", lambda: 32 * GIB)


@pytest.mark.parametrize(
    ("asked", "command"), [pytest.param(*c, id=c[0]) for c in COMMANDS if c[0]]
)
def test_a_recipe(asked, command, capfd):
    assert cli.main(["fit", "--json", *shlex.split(asked)[1:]]) == 0
    report, (model, *options) = json.loads(capfd.readouterr().out), shlex.split(command)
    assert report["command"] == shlex.join(["vllm", "serve", model, *options])
    card = next(card for card in DISCRETE.values() if card.name == report["card"])
    with planning_for(replace(card, memory=card.memory or 16 * GIB), DESKTOP_GIB):
        assert plan.check_start(model, options).model_config.max_model_len == report["context"]


def test_the_servers_for_retrieval_fit_what_the_chat_server_leaves():
    taken, others = DESKTOP_GIB, [shlex.split(command) for asked, command in COMMANDS if not asked]
    assert len(others) == 2
    for model, *options in others:
        with planning_for(DISCRETE[0xE20B], taken):
            config = plan.check_start(model, options)
        needs, length = footprint(config), config.model_config.max_model_len
        cache = config.cache_config.kv_cache_memory_bytes or 0
        assert config.model_config.runner_type == "pooling" and cache >= needs.kv_bytes(length)
        taken += (needs.bytes_to_serve(0) + cache) / GIB
    assert taken < float(re.search(r"--reserve (\S+)", TEXT)[1])


def test_drafts_and_a_4_bit_cache_cause_no_warning(caplog):
    drafts = '--speculative-config={"method": "mtp", "num_speculative_tokens": 3}'
    options = ["--quantization=sym_int4", "--kv-cache-dtype=turboquant_4bit_nc", drafts]
    with planning_for(DISCRETE[0xE20B], DESKTOP_GIB), caplog.at_level("INFO", "vllm"):
        plan.check_start("Qwen/Qwen3.5-9B", options)
    assert "same MTP layer" in caplog.text
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
