"""Two processes with a card each: PyPI's oneCCL, and host memory that both cards map."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.driver.stand_in import HERE, ROOT
from tests.support.marks import slow
from tools import toolchain
from vllm_arc.parallel import oneccl


@pytest.fixture
def on_two_cards(stack, tmp_path):
    def run(card, function, **variables):
        def rank(number):
            asked = "-m", "tests.driver.two_cards", function, number, tmp_path
            finished = stack.start([card] * 2, *asked, ZE_AFFINITY_MASK=number, **variables)
            assert finished.returncode == 0, finished.stdout[-3000:] + finished.stderr[-6000:]
            return json.loads(finished.stdout.rpartition("RESULT ")[2].splitlines()[0])

        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(rank, "01"))

    return run


@pytest.mark.parametrize("card", ["b580", slow("a770")])
def test_both_cards_reach_the_shared_memory(card, on_two_cards):
    expected = {"is host memory to SYCL": True, "launches": 1, "words": [8, 7]}
    assert on_two_cards(card, "shared_memory") == [expected] * 2


@pytest.mark.slow
def test_oneccl_loads_with_no_variable_set(stack):
    """Here nothing of Intel's is on the library path, as in a user's environment."""
    script = """if True:
        import ctypes, sys
        from vllm_arc.device import runtime
        from vllm_arc.parallel import oneccl
        ccl = ctypes.CDLL(str(runtime.library("oneccl", "libccl.so.2")))
        if sys.argv[1:]:
            oneccl.load(on_one_machine=True)
        sys.exit(ccl.onecclGetVersion(ctypes.byref(ctypes.c_int())))"""
    variables = {"PYTHONPATH": os.pathsep.join(map(str, (ROOT, toolchain.oneccl())))}
    variables["CCL_PLUGIN"] = "ONECCL_LEGACY"  # which it would choose by itself if it saw a card
    plain, prepared = (
        subprocess.run([sys.executable, "-c", script, *asked], env=variables, capture_output=True)
        for asked in ((), ("load",))
    )
    assert plain.returncode and b"plugin" in plain.stdout + plain.stderr
    assert prepared.returncode == 0, prepared.stderr


@pytest.mark.slow
@pytest.mark.parametrize("setting", oneccl.SETTINGS)
def test_oneccl_queues_an_all_reduce(setting, on_two_cards):
    """On stand-in A770s it spins for ever, perhaps because it awaits a kernel's result there."""
    paths = os.pathsep.join(map(str, (HERE / "site", ROOT, toolchain.oneccl())))
    for kernels in on_two_cards("b580", "all_reduce", PYTHONPATH=paths, **oneccl.SETTINGS[setting]):
        assert len(kernels) == 2 and all(kernels)
