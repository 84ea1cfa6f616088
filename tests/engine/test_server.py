"""`make serve`, as the openai client sees it, on a machine with no compiler."""

import ast
import json
import os
import random
import re
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import psutil
import pytest

from benchmarks.load import mix
from benchmarks.load.server import Server
from tests.support.engines import SMOL
from tests.support.requests import odd_requests
from tests.support.servers import ROOT, complaints, free_port

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}, "large": {"type": "boolean"}},
    "required": ["city", "large"],
    "additionalProperties": False,
}


def environment_without_compilers(directory, with_triton):
    for program in ("make", "sh", "grep"):
        (directory / program).symlink_to(shutil.which(program))
    dropped = ("CC", "CXX", "MAKEFLAGS", "VLLM_ARC_DEVICE")
    environment = {name: value for name, value in os.environ.items() if name not in dropped}
    environment["PATH"] = str(directory)
    environment["VLLM_ARC_TUNE"] = "off"  # another build's stored plans would cause a warning
    if with_triton:
        # vLLM then takes Triton for usable, but it has no driver: any launch would raise.
        environment["CUDA_VISIBLE_DEVICES"] = ""
    else:
        (directory / "sitecustomize.py").write_text("import sys\nsys.modules['triton'] = None\n")
        environment["PYTHONPATH"] = f"{directory}:{ROOT}"
    return environment


def wait_until_ready(client, process, log):
    deadline = time.monotonic() + 600
    while process.poll() is None and time.monotonic() < deadline:
        try:
            return client.models.list()
        except openai.APIConnectionError:
            time.sleep(1)
    pytest.fail(f"The server did not start:\n{log.read_text()[-6000:]}")


@pytest.fixture(scope="module", params=["bf16", "sym_int4"])
def server(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("server")
    port = free_port()
    arguments = f"--port {port} --enable-auto-tool-choice --tool-call-parser hermes"
    if request.param == "bf16":
        arguments += " --tool-strict-level parameter --api-key none"  # the key is the client's
    else:
        arguments += " --quantization sym_int4 --max-model-len 384 --block-size 16"
        arguments += " --num-gpu-blocks-override 26"
    log = directory / "log"
    with log.open("w") as output:
        process = subprocess.Popen(
            ["make", "--assume-old=build/.built", "serve", f"ARGS={arguments}"],
            cwd=ROOT,
            env=environment_without_compilers(directory, with_triton=request.param == "bf16"),
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0
        )
        wait_until_ready(client, process, log)
        client.log, client.scheme, client.process = log, request.param, process
        yield client
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def chat(server, messages=QUESTION, **settings):
    settings = {"temperature": 0, "max_tokens": 24, **settings}
    return server.chat.completions.create(model=SMOL, messages=messages, **settings)


def test_the_start_is_quiet_and_names_its_waits(server):
    """First, since the log of a request may hold a warning."""
    log = server.log.read_text()
    # torch rightly misses the Triton that this server's environment hides.
    hidden = "(?i)^W.* triton not (found|available).*\n" if server.scheme == "sym_int4" else "^$"
    assert not complaints(re.sub(hidden, "", log, flags=re.M))
    waits = ["Starting the engine's process", "Loading safetensors", "Building kernels: 100%"]
    waits += ["Tracing and fusing", "Capturing graphs: 100%", "Checking graphs: 100%"]
    assert [wait for wait in waits if wait not in log] == []
    assert ("Quantizing the weights to sym_int4" in log) == (server.scheme == "sym_int4")


def test_chat(server):
    assert "capital of France is Paris" in chat(server).choices[0].message.content


def test_the_log_says_what_serves_the_model(server):
    log = server.log.read_text()
    assert "vllm-arc runs on" in log and "decode_bf16_64" in log and "http://127.0.0.1:" in log
    assert ("gemv_int4_bf16_g64_1" in log) == (server.scheme == "sym_int4")


@pytest.mark.slow
def test_a_short_load(server):
    if server.scheme != "sym_int4":
        pytest.skip("the other server has the small cache")
    result = mix.run(Server(server.base_url.port, server.process.pid), 40, 16, seed=27, rounds=1)
    assert result["faults"] == {} and set(result["requests"]) == set(mix.KINDS)


def test_streaming(server):
    pieces = [chunk.choices[0].delta.content or "" for chunk in chat(server, stream=True)]
    assert len(pieces) > 5 and "capital of France is Paris" in "".join(pieces)


def test_concurrent_requests_get_their_own_answers(server):
    capitals = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo", "Germany": "Berlin"}

    def ask(country):
        question = [{"role": "user", "content": f"What is the capital of {country}?"}]
        return chat(server, question).choices[0].message.content

    with ThreadPoolExecutor(len(capitals)) as pool:
        for answer, capital in zip(pool.map(ask, capitals), capitals.values(), strict=True):
            assert capital in answer


def test_sampling_with_penalties_and_logprobs(server):
    settings = {"temperature": 0.8, "top_p": 0.9, "frequency_penalty": 0.5, "seed": 3}
    choice = chat(server, logprobs=True, top_logprobs=3, **settings).choices[0]
    assert choice.message.content
    for token in choice.logprobs.content:
        assert len(token.top_logprobs) == 3 and token.logprob <= token.top_logprobs[0].logprob <= 0


def test_bad_words(server):
    reply = chat(server, extra_body={"bad_words": ["Paris"]}).choices[0].message.content
    assert "capital" in reply and " Paris" not in reply


def test_json_schema(server):
    shape = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    reply = json.loads(
        chat(server, response_format=shape, max_tokens=80).choices[0].message.content
    )
    assert reply["city"] in ("Paris", "Rome") and isinstance(reply["large"], bool)


def test_tool_call(server):
    tool = {"type": "function", "function": {"name": "visit", "parameters": CITY, "strict": True}}
    choice = {"type": "function", "function": {"name": "visit"}}
    reply = chat(server, tools=[tool], tool_choice=choice, max_tokens=80)
    (call,) = reply.choices[0].message.tool_calls
    assert call.function.name == "visit"
    assert set(json.loads(call.function.arguments)) == {"city", "large"}


@pytest.mark.parametrize("client", ["openai", "anthropic"])
def test_the_manuals_tool_call(client, server, capsys):
    """Runs the code of the recipe for agents, with this server's address and model in it."""
    if server.scheme != "bf16":
        pytest.skip("the other server has the recipe's strictness")
    page = (ROOT / "docs/manual/recipes.md").read_text()
    code = re.search(rf"```python\n(import {client}\b.*?)```", page, re.DOTALL)[1]
    code = code.replace(":8000", f":{server.base_url.port}").replace('"local"', repr(SMOL))
    exec(code.replace("4096", "96"), names := {})
    name, _, arguments = capsys.readouterr().out.partition(" ")
    assert name == "run_tests" and names["reply"].model == SMOL
    assert ast.literal_eval(arguments) in [{"suite": "unit"}, {"suite": "integration"}]


def test_with_a_key_only_health_and_metrics_answer_without_it(server):
    if server.scheme != "bf16":
        pytest.skip("the other server has the key")
    # vLLM's log lists every route of the application, also those that its schema hides.
    routes = re.findall(r"Route: (\S+), (?:Methods: ([A-Z, ]+))?", server.log.read_text())
    assert {"/invocations", "/tokenize", "/docs", "/v1/models"} <= {path for path, _ in routes}
    with httpx.Client(base_url=str(server.base_url.copy_with(path="")), trust_env=False) as anyone:
        for path, methods in [*routes, ("/no/such/route", "")]:
            for method in [*re.findall("[A-Z]+", methods or "GET"), "OPTIONS"]:
                status = anyone.request(method, re.sub("{.*?}", "x", path)).status_code
                assert (status != 401) == (path in ("/health", "/metrics")), (method, path)
        assert anyone.get("/health").status_code == anyone.get("/metrics").status_code == 200
        preflight = {"Origin": "http://127.0.0.1", "Access-Control-Request-Method": "POST"}
        assert "CORS" in anyone.options("/v1/completions", headers=preflight).text  # not allowed
        key, body = {"Authorization": "Bearer none"}, {"prompt": "Hello", "max_tokens": 1}
        assert anyone.post("/invocations", headers=key, json=body).json()["choices"]


def test_any_sampling_parameters_give_a_reply_or_a_4xx(server, request):
    if server.scheme != "sym_int4":
        pytest.skip("one server is enough")
    url, generator = f"{server.base_url}completions", random.Random(16)
    # A connection for each request, since the server closes idle ones.
    limits = httpx.Limits(max_keepalive_connections=0)
    request.addfinalizer(
        (client := httpx.Client(timeout=300, limits=limits, trust_env=False)).close
    )

    def post(settings):
        # Python's JSON has NaN and Infinity, and so has the server's.
        body = json.dumps({"prompt": "The capital of France is", "max_tokens": 3, **settings})
        return client.post(url, content=body, headers={"Content-Type": "application/json"})

    requests = list(odd_requests(generator, 120))
    canary = {"prompt": "The United States of", "temperature": 0, "max_tokens": 1, "logprobs": 0}
    # The rows of a step choose the kernel of its GEMMs, and each kernel rounds in its own way.
    crowds = (post(canary | {"prompt": [canary["prompt"]] * size}) for size in (1, 8, 40))
    right = [one["logprobs"]["token_logprobs"] for c in crowds for one in c.json()["choices"]]
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(post, [one for odd in requests for one in (odd, canary)]))
    for settings, reply, after in zip(requests, replies[::2], replies[1::2], strict=True):
        assert reply.status_code == 200 or 400 <= reply.status_code < 500, (settings, reply.text)
        given = after.json()["choices"][0]["logprobs"]
        assert given["tokens"] == [" America"], settings
        assert pytest.approx(given["token_logprobs"], abs=0.1) in right, settings
        if reply.status_code == 200 and (allowed := settings.get("allowed_token_ids")):
            assert {t for one in reply.json()["choices"] for t in one["token_ids"]} <= {*allowed}
    assert 30 < sum(reply.status_code == 200 for reply in replies[::2]) < len(requests) - 30
    refusal = post({"logit_bias": dict.fromkeys(range(1025), 1)}).json()["error"]
    assert (refusal["code"], refusal["param"]) == (400, "logit_bias")


def test_the_exit_status_tells_a_dead_engine_from_a_wanted_stop(server):
    """Last, since it ends the server: the one by a signal, the other by killing its engine."""
    children = psutil.Process(server.process.pid).children(recursive=True)
    (engine,) = (child for child in children if "EngineCore" in child.name())
    if server.scheme == "bf16":
        before = len(server.log.read_text())
        engine.parent().terminate()
        assert server.process.wait(timeout=120) == 0
        assert not complaints(server.log.read_text()[before:])
    else:
        engine.kill()
        assert server.process.wait(timeout=120) != 0
        assert "The engine has died" in server.log.read_text()
