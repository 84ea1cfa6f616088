"""The `--device` flag, which vLLM no longer has.

The platform is chosen before the command line is read, so the flag cannot select the device. It
only checks that the selected device is the one that the user meant.
"""

import argparse

from vllm_arc import device, envs


def _validate(wanted: str) -> str:
    from vllm_arc.device import xpu

    found = device.find_device()
    actual = found.torch_type if found else None
    if wanted == "xpu" and actual != "xpu":
        chosen = f"VLLM_ARC_DEVICE={envs.device()} selects the CPU device. Unset it."
        raise argparse.ArgumentTypeError(xpu.why_unusable() or chosen)
    if wanted == "cpu" and actual != "cpu":
        raise argparse.ArgumentTypeError(
            "the CPU device is selected before the command line is read. Set VLLM_ARC_DEVICE=cpu "
            "in the environment."
        )
    return wanted


def add_device_flag(parser: argparse.ArgumentParser) -> None:
    """Adds `--device` to `parser`, unless the parser has it already."""
    if "--device" not in parser._option_string_actions:
        parser.add_argument(
            "--device",
            type=_validate,
            choices=envs.DEVICES,
            default="auto",
            help="Stop, and say why, unless vllm-arc serves on this device: xpu (an Intel GPU) or "
            "cpu (the SYCL CPU device, with VLLM_ARC_DEVICE=cpu).",
        )
