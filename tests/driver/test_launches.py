"""The real driver builds our kernels, and accepts the launches that are planned for its card."""

import json
import shutil

import pytest

from tests.driver import planning
from tests.support.marks import cases
from vllm_arc.device.cards import Card
from vllm_arc.device.manifest import SHIPPED_KERNELS, Manifest
from vllm_arc.selftest import checks


def kernels_of(launches):
    return {kernel for kernel, _, _ in launches}


@pytest.fixture
def refused(stack, tmp_path):
    def launch(card, launches):
        (path := tmp_path / "launches.json").write_text(json.dumps(sorted(launches)))
        return stack.call([card], "launch", str(path))

    return launch


@pytest.mark.parametrize(
    "name", cases(planning.ENGINES, slow_ones=planning.ENGINES.keys() - {"dense-int4"})
)
def test_what_an_engine_plans(name, card, described, refused, tmp_path, monkeypatch):
    monkeypatch.setattr("vllm_arc.envs.cache_directory", lambda: tmp_path / "cache")
    with planning.planning_for(Card(**described(card)["card"])) as device:
        monkeypatch.setattr(checks, "run", device.pass_check)
        planning.serve(name, tmp_path)
    kernels = kernels_of(device.planned)
    assert all(
        any(part in one for one in kernels) for part in ("prefill", "decode", "gemv", "draw_token")
    )
    assert kernels <= kernels_of(device.tested), "They would serve without a self-test."
    assert refused(card, device.planned | device.tested) == {}


@pytest.mark.slow
def test_every_shipped_kernel_as_the_selftest_plans_it(card, described, refused):
    facts = Card(**described(card)["card"])
    with planning.planning_for(facts) as device:
        for check in checks.checks():
            if check.family != "graphs":
                checks.run(check)
    shipped = Manifest.read(SHIPPED_KERNELS / facts.target).kernels
    assert kernels_of(device.planned) == set(shipped)
    assert refused(card, device.planned) == {}


@pytest.mark.parametrize(("card", "max_work_items"), [("b580", 512), ("a770", 512)])
def test_the_build_options_arrive(card, max_work_items, described, refused):
    """Large registers halve a core's threads, and so the largest work-group."""
    kernels = Manifest.read(SHIPPED_KERNELS / described(card)["card"]["target"]).kernels
    large = next(name for name, kernel in kernels.items() if kernel.large_registers)
    tried = [
        (large, 1, max_work_items),
        (large, 1, 2 * max_work_items),
        ("positions", 1, 2 * max_work_items),
    ]
    assert list(refused(card, tried)) == [f"{large} 1 {2 * max_work_items}"]


def test_a_failed_build_is_an_error_that_the_card_survives(card, described, stack, tmp_path):
    target = described(card)["card"]["target"]
    modules = shutil.copytree(SHIPPED_KERNELS / target, tmp_path / target)
    shutil.copy(modules / "positions.spv", modules / "bad_words.spv")
    (modules / "count_tokens.spv").write_bytes(b"not SPIR-V at all...")
    errors, dispatched = stack.call([card], "building", str(tmp_path))
    for name, error in zip(("bad_words", "count_tokens"), errors, strict=True):
        assert f"DeviceError: The driver could not build the {target} kernel {name}" in error
    assert dispatched == 1
