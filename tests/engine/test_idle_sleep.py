"""A server that falls asleep by itself, and its /metrics."""

import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.engines import random_prompts, tiny_model
from tests.support.images import tiny_processor
from tests.support.marks import slow
from tests.support.servers import serving

IDLE_SECONDS = 0.3


class Client(httpx.Client):
    def complete(self):
        body = {"prompt": random_prompts(40)[0], "max_tokens": 4, "temperature": 0, "logprobs": 0}
        return self.post("/v1/completions", json=body)

    def reply(self):
        response = self.complete()
        assert response.status_code == 200, response.text
        return response.json()["choices"][0]["logprobs"]["token_logprobs"]

    def gauge(self, name):
        """Returns its values by rank."""
        families = text_string_to_metric_families(self.get("/metrics").text)
        (family,) = (one for one in families if one.name == f"vllm_arc:card_{name}")
        return {sample.labels["rank"]: sample.value for sample in family.samples}

    def await_sleep(self):
        """Asks all that a supervisor would, far more often than the idle time lasts."""
        deadline = time.monotonic() + 300
        while not self.get("/is_sleeping").json()["is_sleeping"]:
            for path in ("/health", "/health_generate", "/metrics", "/v1/models"):
                assert self.get(path).status_code == 200
            assert time.monotonic() < deadline


@pytest.fixture(scope="module", params=[None, slow("tensor"), slow("pipeline")])
def server(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("server")
    tiny_model("qwen3", directory, num_hidden_layers=3)
    tiny_processor().tokenizer.save_pretrained(directory)
    ranks = 2 if request.param else 1
    settings = {"sleep_after_minutes": IDLE_SECONDS / 60, "sleep_level": ranks}
    arguments = [
        f"--additional-config={json.dumps(settings)}",
        f"--{request.param or 'tensor'}-parallel-size={ranks}",
        *("--max-model-len=64", "--max-num-seqs=2", "--kv-cache-memory-bytes=4000000"),
        *("--kv-offloading-size=0.01", "--block-size=16", "-cc.mode=0"),
        "--worker-cls=tests.engine.taken_card.Worker",
    ]
    taken = directory / "taken"
    variables = {"TAKEN_FLAG": str(taken), "VLLM_SERVER_DEV_MODE": "1", "VLLM_ARC_SELFTEST": "off"}
    with (
        serving(directory, directory / "log", *arguments, **variables) as server,
        Client(base_url=server.await_health().url, timeout=300) as client,
    ):
        client.taken, client.log, client.ranks = taken, server.log, ranks
        client.computed = client.reply()
        client.expected = client.reply()  # from a cached prefix, which the host keeps
        yield client


def test_supervisors_neither_keep_it_awake_nor_wake_it(server):
    server.await_sleep()
    wakes = server.log.read_text().count("to wake up")
    for path in ("/health", "/health_generate", "/v1/models"):
        assert server.get(path).status_code == 200
    deadline = time.monotonic() + 300
    while list(server.gauge("asleep").values()) != [1] * server.ranks:
        assert time.monotonic() < deadline
        time.sleep(0.2)
    total = server.gauge("memory_total_bytes")["0"]
    for name in ("memory_free_bytes", "memory_engine_bytes"):
        assert 0 < server.gauge(name)["0"] < total
    assert server.log.read_text().count("to wake up") == wakes
    assert server.reply() == server.expected
    assert server.log.read_text().count("to wake up") == wakes + 1


def test_requests_that_race_with_falling_asleep_are_served(server):
    def requests(seed):
        for pause in random.Random(seed).choices([0.8, 1, 1.05, 1.2, 2], k=3):
            time.sleep(pause * IDLE_SECONDS)
            assert server.reply() == pytest.approx(server.expected, abs=0.05)

    requests(0)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(requests, (1, 2)))


def test_a_taken_card_fails_the_request_and_a_later_one_wakes_it(server):
    server.await_sleep()
    server.taken.touch()
    for _ in range(2):
        refusal = server.complete()
        assert refusal.status_code == 503
        assert "Close the program that has taken the memory" in refusal.json()["error"]["message"]
        assert server.get("/health").status_code == 200
    server.taken.unlink()
    assert server.reply() == server.expected


def test_an_explicit_sleep_lasts_until_an_explicit_wake_up(server):
    assert server.post("/sleep").status_code == 200
    assert server.get("/health_generate").status_code == 503
    assert server.post("/wake_up").status_code == 200
    server.await_sleep()
    assert server.reply() == server.computed  # an explicit sleep also empties the host tier
