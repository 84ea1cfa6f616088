#!/usr/bin/env python3
"""Exits with 0 if the server on this host generates a token, and says why not otherwise.

vLLM's /health also passes when the GPU is stuck or computes NaN. A server that generates no text,
or that a request would keep from sleeping, is asked for a dummy step instead.
"""

import json
import math
import os
import sys
import urllib.error
import urllib.request
from http.client import HTTPException
from pathlib import Path
from typing import Any


def _ask(path: str, body: dict[str, Any] | None = None) -> Any:
    request = urllib.request.Request(
        f"http://127.0.0.1:{os.environ.get('SERVE_PORT') or 8000}{path}",
        data=json.dumps(body).encode() if body else None,
        headers={
            "Authorization": f"Bearer {os.environ.get('VLLM_API_KEY', '')}",
            "Content-Type": "application/json",
        },
    )
    # Docker hands its client's proxy settings to every container.
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(request, timeout=float(os.environ.get("HEALTH_TIMEOUT") or 60)) as response:
        return json.loads(response.read() or "null")


def _sleeps_when_idle() -> bool:
    """A container's first process, with or without `init`, has the server's options."""
    return b"sleep_after_minutes" in Path("/proc/1/cmdline").read_bytes()


def _logprob_of_a_token() -> Any:
    model = _ask("/v1/models")["data"][0]["id"]
    # No temperature: the likeliest token's log-probability is at least -log(vocabulary).
    settings = {"max_tokens": 1, "temperature": 0, "logprobs": 0, "ignore_eos": True}
    reply = _ask("/v1/completions", {"model": model, "prompt": "Hello", **settings})
    (logprob,) = reply["choices"][0]["logprobs"]["token_logprobs"]
    return logprob


def _problem_of_the_model() -> str | None:
    if not _sleeps_when_idle():
        try:
            logprob = _logprob_of_a_token()
        except urllib.error.HTTPError as error:
            if error.code != 404:
                raise
        else:
            # vLLM writes -9999 for minus infinity. NaN fails any comparison.
            if isinstance(logprob, int | float) and logprob > -math.log(2**32):
                return None
            return f"The model's output is corrupt: its token has the log-probability {logprob}."
    _ask("/health_generate")
    return None


def problem() -> str | None:
    try:
        return _problem_of_the_model()
    except urllib.error.HTTPError as error:
        if error.code == 401:
            return "The server refused the key. Give it the key in VLLM_API_KEY, not --api-key."
        return f"The server answered {error.code}: {error.read(500).decode(errors='replace')}"
    except (OSError, HTTPException) as error:
        return f"The server did not answer: {error}"
    except (LookupError, TypeError, ValueError) as error:
        return f"The server generated no token: {error!r}"


if __name__ == "__main__":
    sys.exit(problem())
