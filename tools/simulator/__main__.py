"""Has a real model answer through vLLM on each chip's machine code, and compares its
log-probabilities with those of the SYCL CPU device."""

import argparse
import statistics

from tools.simulator.answers import Question, compare
from tools.simulator.cards import CARDS
from tools.simulator.device import SimulatedDevice
from vllm_arc.device import use_device
from vllm_arc.device.cpu import CpuDevice


def main() -> None:
    parser = argparse.ArgumentParser(prog="make simulate", description=__doc__)
    parser.add_argument("--cards", nargs="+", choices=CARDS, default=["b580", "a770"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--question", default="What is the capital of France?")
    parser.add_argument("--dtype", choices=("float16", "bfloat16"), default="float16")
    arguments = parser.parse_args()
    question, failed = Question(arguments.model, arguments.dtype, arguments.question), []
    use_device(CpuDevice("generic"))

    print(f"{question.model} in sym_int4 is asked: {question.text}")
    for card in map(CARDS.__getitem__, arguments.cards):
        print(f"\nThe machine code of {card.chip}, on {card.card.name} (minutes)", flush=True)
        device = SimulatedDevice(card.name, card.card.target)
        found = compare(question, device)
        differences, (mean_limit, worst_limit) = found.differences, found.limits
        print(
            f"  Its answer, from {len(device.executed)} {found.ours.target} kernels: "
            f"{found.ours.text}\n"
            f"  The SYCL CPU device's: {found.expected.text}\n"
            f"  {len(differences)} log-probabilities differ by {statistics.fmean(differences):.4f} "
            f"on average (limit {mean_limit:.2f}) and {max(differences):.4f} at most "
            f"(limit {worst_limit:.2f}).\n"
            f"  The two choose the same int4 scale for {1 - found.other_scales:.2%} of the groups.",
            flush=True,
        )
        if not found.agrees or found.ours.target != card.card.target:
            failed.append(card.chip)
    if failed:
        raise SystemExit(f"The XMX kernels of {' and '.join(failed)} disagree with the CPU device.")
    print("\nThey agree. The machine code was interpreted: nothing ran on an Arc card.")


if __name__ == "__main__":
    main()
