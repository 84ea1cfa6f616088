"""Every engine option of the installed vLLM has been classified, in options.py or in config/."""

import dataclasses
from collections import Counter

import vllm.config
from vllm import AsyncEngineArgs

from tests.contracts import options
from vllm_arc.config.kernel_options import KERNEL_OPTIONS
from vllm_arc.config.unsupported_options import UNSERVED_OPTIONS


def settable(config_class):
    fields = dataclasses.fields(config_class)
    # A pydantic Field keeps its own `init`.
    fields = [one for one in fields if one.init and getattr(one.default, "init", None) is not False]
    return {one.name for one in fields if not one.name.startswith("_")}


def vllms_options():
    arguments = settable(AsyncEngineArgs)
    return arguments | {
        f"{name}.{field}"
        for name in options.CONFIG_CLASSES
        for field in settable(getattr(vllm.config, name)) - arguments
    }


def classified():
    names = [*UNSERVED_OPTIONS, *KERNEL_OPTIONS]
    for groups in (options.SERVED, options.REFUSED, options.IGNORED):
        for line in "\n".join(groups.values()).splitlines():
            owner, _, fields = line.strip().rpartition(":")
            names += [f"{owner}.{field}" if owner else field for field in fields.split()]
    return Counter(names)


def test_every_option_is_classified():
    new = sorted(vllms_options() - classified().keys())
    assert not new, (
        f"Read what vLLM does with {', '.join(new)}. Add each to tests/contracts/options.py as "
        "served or ignored, or refuse it in vllm_arc/config/unsupported_options.py."
    )


def test_every_classified_option_exists_and_has_one_class():
    gone = sorted(classified().keys() - vllms_options())
    assert not gone, f"vLLM no longer has {', '.join(gone)}. A renamed option keeps its class."
    assert not [name for name, count in classified().items() if count > 1]
