"""Two ranks give what one process gives."""

import contextlib
import json
import os
import re
import secrets
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import openai
import psutil
import pytest

from tests.parallel.conftest import GGUF_FILES, MODELS, NEW_TOKENS
from tests.support.engines import engine, generate, random_prompts
from tests.support.marks import slow
from tests.support.servers import ROOT, free_port, serving
from vllm_arc import cli, envs

PROMPTS = random_prompts(3, 12, 90, 30)
SPLITS = {
    "tp": {"tensor_parallel_size": 2},
    "pp": {"pipeline_parallel_size": 2},
    "ep": {"tensor_parallel_size": 2, "enable_expert_parallel": True},
}
SERVER = [
    "--dtype=float16",
    "--max-model-len=256",
    "--max-num-seqs=4",
    "--kv-cache-memory-bytes=64M",
]
BASIC = ("dense", "int4-hybrid-moe")
RAY_TOKEN = secrets.token_hex(32)  # a process keeps the first one that it reads


def replies_and_reports(checkpoint, worker="Reporting", ranks=2, **options):
    with engine(
        checkpoint,
        dtype="float16",
        max_num_batched_tokens=64,
        worker_cls=f"tests.parallel.workers.{worker}",
        **options,
    ) as llm:
        outputs, reports = (
            generate(llm, PROMPTS, max_tokens=NEW_TOKENS, logprobs=0),
            llm.collective_rpc("report"),
        )
    assert [report["problems"] for report in reports] == [(None, None)] * ranks
    replies = [(o.prompt_token_ids, o.outputs[0].token_ids, o.outputs[0].logprobs) for o in outputs]
    return [
        (p, tokens, [r[t].logprob for t, r in zip(tokens, rows, strict=True)])
        for p, tokens, rows in replies
    ], reports


def served_reply(server, checkpoint, rank, prompt):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        (choice,) = client.completions.create(
            model=str(checkpoint),
            prompt=prompt,
            max_tokens=NEW_TOKENS,
            temperature=0,
            logprobs=0,
            extra_body={"ignore_eos": True, "return_token_ids": True},
            extra_headers={"X-data-parallel-rank": str(rank)},
        ).choices
    return prompt, choice.token_ids, choice.logprobs.token_logprobs


def first_of_two_machines():
    return [
        "--tensor-parallel-size=2",
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]


@pytest.mark.parametrize(
    ("split", "checkpoint"),
    [
        *(slow("tp", model) for model in MODELS),
        ("pp", "dense"),
        slow("pp", "int4-hybrid-moe"),
        slow("ep", "moe"),
        ("ep", "int4-hybrid-moe"),
        slow("ep", "mxfp4"),
        *(slow(split, model) for split in ("tp", "pp") for model in GGUF_FILES),
        slow("ep", "gguf-hybrid-moe"),
    ],
    indirect=["checkpoint"],
)
def test_one_machine(split, checkpoint, assert_as_one_process):
    replies, reports = replies_and_reports(checkpoint, **SPLITS[split])
    assert [report["mask"] for report in reports] == ["2", "3"]
    for report in reports:
        assert ("all-reduce x1: host staging by kernels" in report["kernels"]) == (split != "pp")
        assert report["collectives in graphs"] == (report["fused norms"] > 0) == (split != "pp")
        assert report["pipeline"] == ("host staging through gloo" if split == "pp" else None)
    assert_as_one_process(replies)


@pytest.mark.slow
@pytest.mark.parametrize("checkpoint", ["dense"], indirect=True)
@pytest.mark.parametrize("split", ["tp", "pp"])
def test_the_peer_path(split, checkpoint, assert_as_one_process, monkeypatch):
    monkeypatch.setenv("VLLM_ARC_COLLECTIVES", "peer")
    replies, (report, _) = replies_and_reports(checkpoint, **SPLITS[split])
    assert report["pipeline"] == "gloo" if split == "pp" else "x1: gloo" in report["kernels"]
    assert_as_one_process(replies)


@pytest.mark.slow
@pytest.mark.parametrize("checkpoint", ["dense"], indirect=True)
@pytest.mark.parametrize(
    ("worker", "said"),
    [
        ("FailsInACapture", "It cannot be recorded"),
        ("ReplaysWrongly", "differs from an eager step"),
    ],
)
def test_a_bad_capture_keeps_the_pieces(worker, said, checkpoint, assert_as_one_process, capfd):
    replies, reports = replies_and_reports(checkpoint, worker, **SPLITS["tp"])
    assert not any(report["collectives in graphs"] for report in reports)
    assert re.search(f"Graphs cannot hold the collectives.*{said}", "".join(capfd.readouterr()))
    assert_as_one_process(replies)


@pytest.mark.slow
@pytest.mark.parametrize("checkpoint", ["dense"], indirect=True)
def test_the_commands_take_two_ranks(checkpoint, capfd, monkeypatch):
    def printed():
        output = capfd.readouterr().out  # under pytest, the log is there too
        return json.loads(output[output.index('{\n  "model"') :])

    monkeypatch.setenv("VLLM_ARC_TUNE", "off")  # so that it is put back
    options = "--json", "--", "--tensor-parallel-size=2", "--enforce-eager", "--dtype=float16"
    assert cli.main(["bench", str(checkpoint), "--pairs", "8-4", "--rounds", "1", *options]) == 0
    result = printed()
    assert result["card"].startswith("2 x ") and result["bandwidth"].endswith(" in all")
    assert result["rows"][0]["tokens_per_second"] > 0 and result["rows"][0]["peak_memory_gib"] > 0
    small = "--max-model-len=8", "--max-num-seqs=1", "--max-num-batched-tokens=8"
    assert cli.main(["tune", str(checkpoint), *options, *small, SERVER[-1]]) == 0
    ranks = printed()["ranks"]
    assert [(rank["problem"], bool(rank["steps"])) for rank in ranks] == [(None, True)] * 2


@pytest.mark.parametrize("command", ["bench", "tune"])
def test_the_commands_refuse_data_parallelism(command, tmp_path, capfd, monkeypatch):
    monkeypatch.setenv("VLLM_ARC_TUNE", "off")
    assert cli.main([command, str(tmp_path), "--", "--data-parallel-size=2"]) == 1
    assert "Leave out --data-parallel-size" in capfd.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("split", "checkpoint"), [("ep", "int4-hybrid-moe"), ("pp", "dense")], indirect=["checkpoint"]
)
def test_ranks_tune_side_by_side(split, checkpoint, assert_as_one_process, tmp_path, monkeypatch):
    (cache := tmp_path / "cache" / "arc").mkdir(parents=True)
    (compiled := envs.cache_directory() / "cpu-kernels").mkdir(parents=True, exist_ok=True)
    (cache / compiled.name).symlink_to(compiled)
    with monkeypatch.context() as patch:
        patch.setenv("VLLM_CACHE_ROOT", str(cache.parent))
        patch.setenv("VLLM_ARC_TUNE", "short")
        replies, (first, second) = replies_and_reports(checkpoint, **SPLITS[split])
    assert first["tuned"] and second["tuned"] and first["choices"] == second["choices"]
    assert_as_one_process(replies)


@pytest.mark.slow
@pytest.mark.parametrize("checkpoint", ["int4-hybrid-moe"], indirect=True)
def test_four_ranks(checkpoint, assert_as_one_process, monkeypatch):
    monkeypatch.setenv("ZE_AFFINITY_MASK", "2,3,4,5")
    replies, reports = replies_and_reports(checkpoint, ranks=4, **SPLITS["ep"], **SPLITS["pp"])
    assert [report["mask"] for report in reports] == ["2", "3", "4", "5"]
    assert_as_one_process(replies)


@pytest.mark.parametrize("checkpoint", ["int4-hybrid-moe"], indirect=True)
def test_a_flipped_byte_means_host_staging(checkpoint, assert_as_one_process, capfd, monkeypatch):
    monkeypatch.setenv("VLLM_ARC_COLLECTIVES", "peer")
    replies, reports = replies_and_reports(checkpoint, "FlipsAByte", **SPLITS["tp"])
    assert all("host staging through shared memory" in report["kernels"] for report in reports)
    said = "on its rank 1 it gives wrong values in an all-reduce 25 of 25 times at 10 KiB"
    assert said in "".join(capfd.readouterr())
    assert_as_one_process(replies)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("split", "checkpoint"),
    [*(("dp", m) for m in BASIC), ("dp+ep", "int4-hybrid-moe")],
    indirect=["checkpoint"],
)
def test_data_parallel_servers(split, checkpoint, assert_as_one_process, request):
    options = [
        "--data-parallel-size=2",
        "--api-server-count=1",
        *["--enable-expert-parallel"] * ("ep" in split),
    ]
    with serving(checkpoint, checkpoint / "log", *SERVER, *options) as server:
        ask = partial(served_reply, server.await_health(), checkpoint)
        with ThreadPoolExecutor() as pool:
            replies = list(pool.map(ask, [0, 1, 0, 1], PROMPTS))
        replies.append(ask(1, PROMPTS[0]))  # while the other rank is idle
        children = psutil.Process(server.process.pid).children(recursive=True)
        engines = sorted(
            (p for p in children if "EngineCore" in p.cmdline()[0]), key=lambda p: p.pid
        )
        engines[1].kill()
        assert server.process.wait(120) != 0 and not server.survivors()
        log = server.log.read_text()
        assert "EngineCore_DP1 died" in log
        assert ("with the collectives inside" in log) == ("hybrid-moe" in request.node.name)
        assert "Graphs captured" in log and "served unfused" not in log
    assert_as_one_process(replies)


@pytest.mark.slow
@pytest.mark.parametrize("checkpoint", ["dense"], indirect=True)
def test_a_rank_that_dies_ends_the_server(checkpoint):
    with serving(checkpoint, checkpoint / "log", *SERVER, "--tensor-parallel-size=2") as server:
        children = psutil.Process(server.await_health().process.pid).children(recursive=True)
        next(p for p in children if "Worker_TP1" in p.cmdline()[0]).kill()
        assert server.process.wait(120) != 0 and not server.survivors()
    assert "VllmWorker-1 died" in server.log.read_text()


@pytest.mark.slow
@pytest.mark.parametrize("checkpoint", ["dense"], indirect=True)
def test_two_machines_without_ray(checkpoint, assert_as_one_process):
    options = *SERVER, *first_of_two_machines()
    follower = "--node-rank=1", "--headless"
    with (
        serving(checkpoint, checkpoint / "log", *options, ZE_AFFINITY_MASK="2") as first,
        serving(
            checkpoint, checkpoint / "log1", *options, *follower, ZE_AFFINITY_MASK="3"
        ) as second,
    ):
        replies = [served_reply(first.await_health(), checkpoint, 0, p) for p in PROMPTS]
        children = psutil.Process(second.process.pid).children(recursive=True)
        next(p for p in children if "Worker_TP1" in p.cmdline()[0]).kill()
        assert second.process.wait(120) != 0 and not second.survivors()
        assert "VllmWorker-1 died" in second.log.read_text()
        with pytest.raises(openai.APIError):
            served_reply(first, checkpoint, 0, PROMPTS[0])
        assert first.process.wait(120) != 0 and not first.survivors()
    assert_as_one_process(replies)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("split", "checkpoint"),
    [("tp", "dense"), ("dp", "moe"), ("machines", "dense")],
    indirect=["checkpoint"],
)
def test_a_rank_that_never_joins_ends_the_server(split, checkpoint):
    options = {
        "tp": ["--tensor-parallel-size=2"],
        "dp": ["--data-parallel-size=2", "--api-server-count=1"],
        "machines": first_of_two_machines(),
    }[split] + ["--worker-cls=tests.parallel.workers.NeverJoins"]
    with serving(
        checkpoint, checkpoint / "log", *SERVER, *options, VLLM_ARC_RANK_TIMEOUT="3"
    ) as server:
        assert server.process.wait(300) != 0 and not server.survivors()
    assert "Rank 1 did not reach the start within 3 s" in server.log.read_text()


@pytest.fixture
def two_nodes(monkeypatch):
    """Each has one card, as its mask says. Ray would trade 127.0.0.1 for an outer address."""
    import ray

    port, nodes = free_port(), []
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", RAY_TOKEN)
    monkeypatch.setenv("RAY_ADDRESS", f"127.0.0.2:{port}")
    start = [
        sys.executable,
        "-m",
        "ray.scripts.scripts",
        "start",
        "--block",
        "--num-cpus=1",
        "--num-gpus=1",
    ]
    start += ["--object-store-memory=100000000"]
    with tempfile.TemporaryDirectory(
        prefix="ray", ignore_cleanup_errors=True
    ) as short:  # for its sockets' names
        head = ["--head", f"--port={port}", "--include-dashboard=false", f"--temp-dir={short}"]
        try:
            for card, role in (("2", head), ("3", [f"--address=127.0.0.2:{port}"])):
                variables = {
                    **os.environ,
                    "ZE_AFFINITY_MASK": card,
                    "PYTHONPATH": str(ROOT),
                    "PYTHONUNBUFFERED": "1",
                }
                nodes.append(
                    subprocess.Popen(
                        [*start, *role, f"--node-ip-address=127.0.0.{card}"],
                        env=variables,
                        stdout=subprocess.PIPE,
                        text=True,
                    )
                )
                assert any("Ray runtime started" in line for line in nodes[-1].stdout)
            ray.init(_node_ip_address="127.0.0.2")
            yield
        finally:
            ray.shutdown()
            for node in (psutil.Process(node.pid) for node in nodes):
                for process in (*node.children(recursive=True), node):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()


@pytest.mark.slow
@pytest.mark.parametrize("checkpoint", ["dense"], indirect=True)
@pytest.mark.parametrize("worker", ["Reporting", "OnItsOwnMachine"])
def test_two_ray_nodes(worker, checkpoint, two_nodes, assert_as_one_process):
    replies, reports = replies_and_reports(
        checkpoint, worker, distributed_executor_backend="ray", **SPLITS["tp"]
    )
    assert ("host staging through gloo" in reports[0]["kernels"]) == (worker != "Reporting")
    assert sorted(report["mask"] for report in reports) == ["2", "3"]
    assert_as_one_process(replies)
