"""Runs the load on a local server, over HTTP."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection, HTTPResponse
from typing import Any

import psutil

from benchmarks.load.mix import Outcome, Request

_TIMEOUT = 900


class Server:
    """A target of the load that listens on loopback. Its memory is that of the process `pid`."""

    def __init__(self, port: int, pid: int) -> None:
        self._port, self._process = port, psutil.Process(pid)
        self.longest = json.loads(self._get("/v1/models"))["data"][0]["max_model_len"]

    def _get(self, path: str) -> str:
        connection = HTTPConnection("127.0.0.1", self._port, timeout=_TIMEOUT)
        try:
            connection.request("GET", path)
            return connection.getresponse().read().decode()
        finally:
            connection.close()

    @staticmethod
    def _read(request: Request, response: HTTPResponse) -> dict[str, Any]:
        """Returns the whole reply or a stream's last event. An abandoned stream gives nothing."""
        if request.kind == "abandoned":
            response.readline()
            return {}
        if request.kind == "streamed":
            return json.loads([line for line in response if line.startswith(b"data: {")][-1][6:])
        return json.load(response)

    def _send(self, request: Request) -> Outcome:
        stream = {"stream": True, "stream_options": {"include_usage": True}}
        body = json.dumps(
            request.body | (stream if request.kind in ("streamed", "abandoned") else {})
        )
        if request.kind == "malformed" and len(body) % 4 == 0:
            body = body[: len(body) // 2]  # not even JSON
        connection, start = (
            HTTPConnection("127.0.0.1", self._port, timeout=_TIMEOUT),
            time.monotonic(),
        )
        try:
            connection.request(
                "POST", "/v1/completions", body, {"Content-Type": "application/json"}
            )
            with connection.getresponse() as response:
                reply = self._read(request, response) if response.status == 200 else {}
        except OSError:
            return Outcome(request, 0, time.monotonic() - start)
        finally:
            connection.close()
        positions = (
            reply["choices"][0]["prompt_logprobs"][1:] if reply and request.kind == "canary" else []
        )
        logprobs = [next(iter(position.values()))["logprob"] for position in positions]
        tokens = (reply.get("usage") or {}).get("completion_tokens", 0)
        return Outcome(request, response.status, time.monotonic() - start, tokens, logprobs)

    def _metric(self, name: str) -> int:
        return int(
            sum(map(float, re.findall(rf"^vllm:{name}{{.*}} (\S+)$", self._get("/metrics"), re.M)))
        )

    def run(self, requests: list[Request], clients: int) -> list[Outcome]:
        with ThreadPoolExecutor(clients) as pool:
            outcomes = list(pool.map(self._send, requests))
        time.sleep(1)  # for the last abandoned ones to leave the batch
        return outcomes

    def memory(self) -> int:
        processes = [self._process, *self._process.children(recursive=True)]
        return sum(process.memory_info().rss for process in processes)

    def preemptions(self) -> int:
        return self._metric("num_preemptions_total")
