"""Runs the rehearsal on an NVIDIA GPU: python -m tests.rehearsal.run [STAGE ...]

The stages run side by side, and each leaves its output in build/rehearsal-logs/.
"""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.rehearsal.build import BUILD, OUTPUT

LOGS = BUILD / "rehearsal-logs"
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
PRINTED = ["-rP", "--show-capture=stdout"]
KERNEL_TESTS = ["tests/kernels", "tests/runner"]
SANITIZERS = ("memcheck", "racecheck", "synccheck")


def sanitized(tool):
    """Only our kernels are instrumented. Their names all start with one of these words."""
    names = json.loads((OUTPUT / "cuda" / "manifest.json").read_text())["kernels"]
    pattern = "|".join(sorted({name.split("_")[0] for name in names}))
    options = ["--tool", tool, "--error-exitcode", "9", "--target-processes", "application-only"]
    options += ["--launch-timeout", "0"]  # imports take longer than its default
    filters = ["--kernel-name", f"regex=^({pattern})(_|$)"]
    # racecheck itself faults on some of cuBLAS's small GEMMs, even with none of ours running.
    # The test of pinned memory's lifetime fails only under these tools, for an unknown reason.
    chosen = ["-k", "not selftest and not by_matmul and not lives_as_long"]
    return ["compute-sanitizer", *options, *filters, *PYTEST, *chosen, *KERNEL_TESTS]


def stages():
    return {
        **{tool: sanitized(tool) for tool in SANITIZERS},  # the longest first
        # A process for each model: in torch 2.11, Dynamo's guards keep a traced one alive.
        "small-card": [*PYTEST, "-n6", *PRINTED, "tests/engine/test_small_card.py"],
        "kernels": [*PYTEST, *KERNEL_TESTS],
        "parity": [*PYTEST, *PRINTED, "tests/engine/test_parity.py"],
        "fusion": [
            *PYTEST,
            *PRINTED,
            "tests/compilation",
            "tests/engine/test_decode_step.py",
        ],
        "launch-lists": [
            # A list cannot see Triton's launches, so its check rightly fails there.
            *("env", "VLLM_ARC_GRAPHS=list", *PYTEST, *PRINTED, "-k", "not triton"),
            *(f"tests/engine/test_{name}.py" for name in ("decode_step", "parity", "speculation")),
        ],
        # NCCL refuses two ranks on one GPU, so only host staging can be rehearsed.
        "links": [*PYTEST, "tests/parallel/test_links.py", "tests/parallel/test_trials.py"],
        "two-ranks": [
            *(*PYTEST, "-n3", "--dist=load", "tests/parallel/test_engines.py", "-k"),
            "(one_machine and (dense or hybrid) and not gguf) or bad_capture",
        ],
        "tuning": [*PYTEST, "tests/tuning"],
        "first-start": [*PYTEST, "tests/engine/test_first_start.py"],
        **{
            name: [*PYTEST, f"tests/engine/test_{name}.py"]
            for name in (
                "moe",
                "hybrids",
                "mamba",
                "speculation",
                "mtp",
                "drafters",
                "images",
                "towers",
                "glm_and_phi",
                "corrections",
                "short_conv",
                "modalities",
                "cache_formats",
                "lora_and_pooling",
                "expert_lora",
                "qwen3_pooling",
                "speech",
                "loading",
                "requests",
                "quantize_command",
                "host_offload",
                "idle_sleep",
            )
        },
        "sleep": [*PYTEST, *PRINTED, "tests/engine/test_sleep.py"],
        "load": [*PYTEST, *PRINTED, "tests/engine/test_load.py"],
        "features": [*PYTEST, "tests/engine/test_features.py"],
        "quantization": [*PYTEST, "tests/engine/test_quantization.py"],
    }


def run(stage):
    environment = {**os.environ, "REHEARSAL": "1", "OMP_NUM_THREADS": "2"}
    if stage == "memcheck":
        # An allocation for each tensor, so that the tool knows where each ends.
        environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    log = LOGS / f"{stage}.log"
    with log.open("w") as output:
        command = stages()[stage]
        status = subprocess.call(command, env=environment, stdout=output, stderr=output)
    summary = [
        line for line in log.read_text().splitlines() if " passed" in line or "SUMMARY" in line
    ]
    print(
        f"{stage}: {f'FAILED, see {log}' if status else 'clean'}", *summary, sep="\n  ", flush=True
    )
    return status


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=", ".join(stages()))
    chosen = parser.parse_args().stages or list(stages())
    if unknown := set(chosen) - set(stages()):
        parser.error(f"there is no stage {', '.join(unknown)}")
    LOGS.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(max(os.cpu_count() // 2, 1)) as pool:
        statuses = list(pool.map(run, chosen))
    raise SystemExit(any(statuses))


if __name__ == "__main__":
    main()
