#!/usr/bin/env python3
"""Exits with 0 if the server on this host generates a token, and says why not otherwise.

vLLM's /health also passes when the GPU is stuck or computes NaN.
"""

import json
import math
import os
import sys
import urllib.error
import urllib.request
from http.client import HTTPException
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
        return json.load(response)


def problem() -> str | None:
    try:
        model = _ask("/v1/models")["data"][0]["id"]
        # No temperature: the likeliest token's log-probability is at least -log(vocabulary).
        settings = {"max_tokens": 1, "temperature": 0, "logprobs": 0, "ignore_eos": True}
        reply = _ask("/v1/completions", {"model": model, "prompt": "Hello", **settings})
        (logprob,) = reply["choices"][0]["logprobs"]["token_logprobs"]
    except urllib.error.HTTPError as error:
        if error.code == 401:
            return "The server refused the key. Give it the key in VLLM_API_KEY, not --api-key."
        return f"The server answered {error.code}: {error.read(500).decode(errors='replace')}"
    except (OSError, HTTPException) as error:
        return f"The server did not answer: {error}"
    except (LookupError, TypeError, ValueError) as error:
        return f"The server generated no token: {error!r}"
    # vLLM writes -9999 for minus infinity. NaN fails any comparison.
    if not isinstance(logprob, int | float) or not logprob > -math.log(2**32):
        return f"The model's output is corrupt: its token has the log-probability {logprob}."
    return None


if __name__ == "__main__":
    sys.exit(problem())
