"""The part of `vllm-arc bench` that measures drafts on real text."""

import json
import weakref

import pytest

from tests.support.engines import tiny_model
from tests.support.images import tiny_processor
from vllm_arc import cli
from vllm_arc.cli.bench import drafts, prompts
from vllm_arc.cli.bench.engine import Reply

pytestmark = pytest.mark.usefixtures("main_device")


def test_acceptance_leaves_out_the_first_and_the_last_step():
    replies = [Reply(1.0, 3.0, [1, 3, 1, 2, 1]), Reply(2.0, 2.5, [1, 3, 3]), Reply(4.0, 4.0, [1])]
    assert drafts.summarize(replies, 2, batch=2) == {
        "tokens_per_second": 2 * 13 / 2.5,
        "tokens_per_step": 2.25,
        "accepted_percent": 62.5,
        "accepted_percent_by_draft": [75, 50],
    }
    with pytest.raises(ValueError, match="too short"):
        drafts.summarize(replies[2:], 2, batch=1)


def test_any_tokenizer_leaves_room_for_a_chat_template():
    longest = max(len(text.encode()) for texts in prompts.PROMPTS.values() for text in texts)
    assert longest + 150 <= prompts.MAX_TOKENS


def test_options_that_cannot_work(tmp_path, capfd):
    assert cli.main(["bench", str(tmp_path), "--drafts", "2"]) == 1
    assert "--drafts needs a --speculative-config" in capfd.readouterr().err
    for wrong in (["--drafts", "0"], ["--temperature", "nan"], ["--temperature", "3"]):
        with pytest.raises(SystemExit, match="2"):
            cli.main(["bench", str(tmp_path), *wrong])


@pytest.mark.slow
def test_a_model_that_drafts_for_itself(tmp_path, capfd, monkeypatch):
    from vllm.distributed import cleanup_dist_env_and_memory

    measure, weights = drafts.measure, []

    def alone_on_the_card(engine, *args):
        assert not any(earlier() is not None for earlier in weights)
        (model,) = engine.collective_rpc(lambda worker: worker.get_model())
        weights.extend(weakref.ref(weight.untyped_storage()) for weight in model.parameters())
        return measure(engine, *args)

    monkeypatch.setattr(drafts, "measure", alone_on_the_card)
    tiny_model("qwen3", tmp_path)
    tiny_processor().tokenizer.save_pretrained(tmp_path)
    command = ["bench", str(tmp_path), "--pairs", "8-16", "--batch", "3", "--drafts", "1", "--json"]
    options = ["--spec-method", "draft_model", "--spec-model", str(tmp_path), "--spec-tokens", "3"]
    assert cli.main([*command, "--", "--dtype", "float16", *options]) == 0
    cleanup_dist_env_and_memory()
    output = capfd.readouterr().out
    rows = json.loads(output[output.index('{\n  "model"') :])["drafts"]
    expected = [(kind, count) for kind in prompts.PROMPTS for count in (0, 1, 3)]
    assert [(row["text"], row["drafts"]) for row in rows] == expected
    for row in rows:
        assert row["tokens_per_step"] == pytest.approx(1 + row["drafts"], rel=0.1)  # near ties
        assert row["accepted_percent"] > 85 if row["drafts"] else row["speedup"] == 1
