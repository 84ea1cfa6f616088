"""The health check, against a made-up server. installations.py points it at a real one."""

import json
import runpy
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

SCRIPT = Path(__file__).resolve().parents[2] / "docker/healthcheck.py"


def token(logprob):
    return {"choices": [{"text": "!", "logprobs": {"token_logprobs": [logprob]}}]}


class Handler(BaseHTTPRequestHandler):
    def answer(self, status, body):
        if self.headers["Authorization"] != "Bearer secret":
            status = 401
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def do_GET(self):
        if self.path == "/health_generate":
            self.answer(self.server.dummy_step, "the step")
        else:
            self.answer(200, {"data": [{"id": "served"}]})

    def do_POST(self):
        self.server.asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.server.reply:
            self.answer(*self.server.reply)
        else:
            self.rfile.read()  # until the client gives up


@pytest.fixture
def server(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("SERVE_PORT", str(server.server_port))
        monkeypatch.setenv("VLLM_API_KEY", "secret")
        yield server
        server.shutdown()


def verdict():
    with pytest.raises(SystemExit) as stop:
        runpy.run_path(str(SCRIPT), run_name="__main__")
    return stop.value.code


def test_a_token_is_health(server, monkeypatch):
    monkeypatch.setenv("http_proxy", "unusable://127.0.0.1")
    monkeypatch.setenv("no_proxy", "")
    server.reply = 200, token(-1.5)
    assert verdict() is None
    assert (server.asked["model"], server.asked["max_tokens"]) == ("served", 1)


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        ((200, token(float("nan"))), "corrupt"),
        ((200, token(None)), "corrupt"),
        ((200, token(-9999.0)), "corrupt"),
        ((200, {"choices": []}), "generated no token"),
        ((500, {"error": "the engine is dead"}), "the engine is dead"),
    ],
)
def test_a_server_that_is_up_but_broken(server, reply, words):
    server.reply = reply
    assert words in verdict()


@pytest.mark.parametrize("sleeps", [False, True])
def test_an_embedder_or_a_server_that_sleeps_takes_a_dummy_step(server, monkeypatch, sleeps):
    server.reply, server.asked = (404, {}), None
    command = b"vllm\0serve\0" + b'{"sleep_after_minutes": 5}' * sleeps
    monkeypatch.setattr(Path, "read_bytes", lambda path: command)
    server.dummy_step = 200
    assert verdict() is None and (server.asked is None) == sleeps
    server.dummy_step = 503
    assert "503" in verdict()


def test_a_stuck_server(server, monkeypatch):
    server.reply = None
    monkeypatch.setenv("HEALTH_TIMEOUT", "0.3")
    assert "timed out" in verdict()


def test_the_wrong_key(server, monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY")
    assert "VLLM_API_KEY" in verdict()
