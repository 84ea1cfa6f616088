"""Starts `vllm serve` on loopback with a small cache, loads it, and exits with 1 on any fault."""

import argparse
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.load import mix
from benchmarks.load.server import Server
from benchmarks.output import add_output_argument

# The KV cache holds about half of what 64 clients need, so that requests are preempted.
SETTINGS = {
    "max_model_len": 512,
    "max_num_seqs": 64,
    "block_size": 16,
    "num_gpu_blocks_override": 128,
}


def _through_a_server(arguments: argparse.Namespace) -> dict[str, Any]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = {**SETTINGS, "host": "127.0.0.1", "port": port}
    command = [str(Path(sys.executable).with_name("vllm")), "serve", arguments.model]
    command += [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    with (arguments.output / "load-server.log").open("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
    try:
        while process.poll() is None:
            try:
                server = Server(port, process.pid)
            except OSError:
                time.sleep(1)
            else:
                return mix.run(server, arguments.requests, arguments.clients, arguments.seed)
        raise SystemExit(f"The server did not start. See {log.name}.")
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)


def _through_an_engine(arguments: argparse.Namespace) -> dict[str, Any]:
    from benchmarks.devices import choose_device
    from benchmarks.load.engine import Engine

    choose_device(not arguments.no_build)
    from vllm import LLM

    llm = LLM(arguments.model, skip_tokenizer_init=True, disable_log_stats=False, **SETTINGS)
    return mix.run(Engine(llm), arguments.requests, arguments.clients, arguments.seed)


def _shortened(model: str, layers: int, directory: str) -> str:
    """Saves the model's first `layers` layers in `directory`, and returns that directory."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    AutoModelForCausalLM.from_pretrained(model, num_hidden_layers=layers).save_pretrained(directory)
    AutoTokenizer.from_pretrained(model).save_pretrained(directory)
    return directory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--layers", type=int, help="keep only so many, for a slow device")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--engine", action="store_true", help="no server; also runs on NVIDIA")
    parser.add_argument("--no-build", action="store_true", help="the NVIDIA kernels are built")
    add_output_argument(parser)
    arguments = parser.parse_args()
    if arguments.requests < mix.ROUNDS or arguments.clients < 1:
        parser.error(f"it takes at least {mix.ROUNDS} requests and one client")
    os.environ.update(VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1")
    arguments.output.mkdir(parents=True, exist_ok=True)
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as directory:
        if arguments.layers:
            arguments.model = _shortened(arguments.model, arguments.layers, directory)
        result = (_through_an_engine if arguments.engine else _through_a_server)(arguments)
    text = json.dumps({**result, "seconds": round(time.monotonic() - start)}, indent=2)
    (arguments.output / "load.json").write_text(text)
    print(text)
    raise SystemExit(bool(result["faults"]))


if __name__ == "__main__":
    main()
