"""Engines that tune their plans, and engines that use them.

The plans are really timed, but the verdicts are rigged, so that every problem changes its plan.
"""

import json
import time

import pytest

from tests.support.drafts import add_head, predictable_model
from tests.support.engines import (
    assert_same_tokens,
    engine,
    generate,
    model_runner,
    quantized_like_the_engine,
    random_prompts,
    tiny_model,
)
from tests.support.launches import launches
from tests.support.parity import ask, assert_close_in_fp16
from vllm_arc import cli
from vllm_arc.selftest import checks
from vllm_arc.tuning import contest, store, tuner
from vllm_arc.worker import tuned_plans

pytestmark = pytest.mark.usefixtures("cache")
NARROW = "gemv_int4_f16_g128_1_narrow"
PROMPTS = random_prompts(3, 40)
OPTIONS = {
    "dtype": "float16",
    "quantization": "sym_int4",
    "max_num_seqs": 2,
    "max_num_batched_tokens": 40,
}


@pytest.fixture
def timed(monkeypatch):
    """Gives a list with an item for each contest, which the last candidate wins."""
    found = []

    def rigged(timer_of, workloads, entrants, rounds):
        narrow = [choice for choice in entrants if choice.kernel == NARROW]
        found.append(winner := (narrow or entrants)[-1])
        seconds, _ = contest.contest(timer_of, workloads, [winner], 1)
        return seconds, [contest.Result(winner, 0.5)]

    monkeypatch.setattr(tuner, "contest", rigged)
    monkeypatch.setattr(tuned_plans, "SHORT_SECONDS", 1e6)
    return found


@pytest.fixture
def logged(monkeypatch):
    found = []
    for logger in (tuned_plans.logger, tuned_plans.startup_gate.logger):
        monkeypatch.setattr(logger, "warning", lambda text, *values: found.append(text % values))
    return found


@pytest.fixture(scope="module")
def model(tmp_path_factory, main_device):
    directory = tmp_path_factory.mktemp("model")
    oracle = tiny_model("qwen3", directory, hidden_size=256)
    return directory, quantized_like_the_engine(oracle, "sym_int4")


def test_a_first_start_tunes_and_the_next_repeats_its_results(
    model, timed, main_device, monkeypatch
):
    directory, oracle = model
    monkeypatch.setattr(type(main_device), "tunes_itself", True)
    with engine(directory, **OPTIONS) as llm:
        assert model_runner(llm).cudagraph_manager.problem is None
        assert_close_in_fp16(first := ask(llm, PROMPTS, 4), oracle)
    chosen = dict(main_device.choices)
    assert {problem.op for problem in chosen} >= {"linear", "fused linear", "decode"}
    assert {problem.rows for problem in chosen} >= {1, 2, 40} and len(chosen) == len(timed)

    timed.clear()
    with launches() as names, engine(directory, **OPTIONS) as llm:
        assert ask(llm, PROMPTS, 4) == first
    assert not timed and main_device.choices == chosen and NARROW in names


@pytest.mark.slow
def test_a_hybrid_with_drafts_and_a_quantized_cache(timed, logged, tmp_path, monkeypatch):
    oracle = predictable_model("qwen3.5", tmp_path, mtp_num_hidden_layers=1)
    add_head(oracle, tmp_path)
    options = OPTIONS | {"quantization": None, "kv_cache_dtype": "fp8"}
    options["speculative_config"] = {"method": "mtp", "num_speculative_tokens": 2}
    replies = []
    for mode in ("off", "full"):
        monkeypatch.setenv("VLLM_ARC_TUNE", mode)
        with engine(tmp_path, **options) as llm:
            assert model_runner(llm).cudagraph_manager.problem is None
            replies.append(generate(llm, PROMPTS, max_tokens=12, logprobs=2))
    assert_same_tokens(*replies)
    decodes = [problem for problem in store.Store().read() if problem.op == "decode"]
    assert {(one.variant, one.sizes[-1]) for one in decodes} == {("fp8", 1), ("fp8", 3)}
    assert not logged


class TestOnOneEngine:
    """Each test prepares the plans again, as a start would."""

    @pytest.fixture(scope="class")
    @classmethod
    def worker(cls, model):
        with engine(model[0], **OPTIONS, enforce_eager=True) as llm:
            yield llm.collective_rpc(lambda worker: worker)[0]

    @pytest.fixture
    def start(self, worker, monkeypatch):
        def start(mode):
            monkeypatch.setenv("VLLM_ARC_TUNE", mode)
            worker.compile_or_warm_up_model()
            return worker.tuned_plans

        monkeypatch.setattr(tuned_plans, "steps_of", lambda runner: [(1, True), (2, True)])
        return start

    def test_what_each_mode_does(self, start, timed, main_device):
        counts = []
        for mode in ("auto", "stored", "off", "short", "short", "full", "full", "again", "off"):
            timed.clear()
            start(mode)
            counts.append((len(timed), len(main_device.choices)))
        n = counts[3][0]
        assert n > 4
        assert counts == [(0, 0)] * 3 + [(n, n), (0, n), (n, n), (0, n), (n, n), (0, 0)]

    def test_an_interrupted_run_goes_on_where_it_stopped(self, start, timed, monkeypatch):
        def interrupting(*arguments, contest=tuner.contest):
            if len(timed) == 3:
                raise KeyboardInterrupt
            return contest(*arguments)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(tuner, "contest", interrupting)
            start("full")
        assert len(store.Store().read()) == 3
        assert len(start("full").entries) == len(timed) > 3

    def test_the_short_form_ends_on_time_with_the_largest_weights(
        self, start, timed, logged, monkeypatch
    ):
        now = time.monotonic
        monkeypatch.setattr(tuned_plans, "SHORT_SECONDS", 2.5e5)
        with monkeypatch.context() as patch:
            patch.setattr(time, "monotonic", lambda: now() + 1e5 * len(timed))
            plans = start("short")
        assert [(problem.op, problem.rows) for problem in plans.entries] == [
            ("decode", 1),
            ("linear", 1),
        ]
        assert list(plans.entries)[1].sizes == (2 * 448, 256) and not logged
        assert not start("short").entries

    def test_an_unwritable_cache_does_not_stop_the_start(self, start, cache, timed, logged):
        (cache / "tuning").touch()
        start("short")
        assert not timed and "VLLM_CACHE_ROOT" in logged[0]

    def test_a_failure_does_not_stop_the_start(self, start, logged, monkeypatch):
        monkeypatch.setattr(tuner, "contest", lambda *_: 1 / 0)
        start("short")
        assert "division by zero" in logged[0]

    def test_a_chosen_tiling_that_fails_its_selftest_is_not_used(
        self, start, timed, logged, cache, main_device, monkeypatch
    ):
        start("short")
        before = dict(main_device.choices)
        (cache / "selftest").unlink()
        monkeypatch.setattr(
            checks, "run", lambda check: checks.Result("gemm", check.name, 9.0, "it is off")
        )
        start("stored")
        kept = {problem: choice for problem, choice in before.items() if choice.kernel != NARROW}
        assert main_device.choices == kept != before
        assert len(logged) == 1 and NARROW in logged[0]


def test_the_command(model, timed, capfd, monkeypatch):
    monkeypatch.setenv("VLLM_ARC_TUNE", "off")  # so that it is restored
    options = [f"--{name}={value}" for name, value in OPTIONS.items()]
    options += ["--kv-cache-memory-bytes=64M", "--skip-tokenizer-init", "--enforce-eager"]
    monkeypatch.setattr(tuned_plans, "steps_of", lambda runner: [(1, True)])
    assert cli.main(["tune", str(model[0]), "--", *options]) == 0
    printed, count = capfd.readouterr().out, len(timed)
    assert NARROW in printed and "Mean speed-up" in printed and str(store.Store().path) in printed

    assert cli.main(["tune", str(model[0]), "--json", "--", *options]) == 0
    (rank,) = json.loads(capfd.readouterr().out)["ranks"]
    assert len(rank["changes"]) == len(timed) == count and rank["changes"][0]["Speed-up"] == 2
    (step,) = rank["steps"]
    assert (step["Step"], step["Tokens"], step["Speed-up"]) == ("decode", 1, pytest.approx(2, 0.01))


def test_the_command_refuses_an_unwritable_cache_at_once(cache, capsys):
    (cache / "tuning").touch()
    assert cli.main(["tune", "a model that is never read"]) == 1
    assert "VLLM_CACHE_ROOT" in capsys.readouterr().err
