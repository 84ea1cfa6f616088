"""What the real driver says of each card, and what vllm-arc and its doctor make of that."""

import json
from dataclasses import replace

import pytest

from tests.driver.stand_in import CARDS, TESTED
from tests.support.marks import cases, slow
from tools.simulator.cards import CARDS as SIMULATED
from vllm_arc.device.cards import DISCRETE, FAMILIES, OFFERED_SHARE


def assert_the_table_agrees(gpu):
    ours, family, sizes = gpu["card"], FAMILIES[gpu["device_id"]], gpu["sub_group_sizes"]
    target = "xehpg" if 8 in sizes else "xe2"
    assert ours["target"] == (
        target if gpu["has_subgroup_matrix_multiply_accumulate"] else "generic"
    )
    assert gpu["has_subgroup_2d_block_io"] or ours["target"] != "xe2"
    assert gpu["lanes"] in sizes and gpu["has_clustered_reduce"]
    assert family.discrete != gpu["is_integrated_gpu"]
    threads = gpu["gpu_eu_count"] * gpu["threads_per_engine"]
    assert ours["cores"] * ours["threads_per_core"] == threads
    offered = gpu["total_memory"] * OFFERED_SHARE
    assert (gpu["largest_allocation"] or offered) <= gpu["max_mem_alloc_size"] + (1 << 20)
    assert ("native" in gpu["graphs"]) == (8 not in sizes)


@pytest.mark.parametrize("name", cases(CARDS, slow_ones=CARDS.keys() - TESTED))
def test_each_generation(name, described):
    assert_the_table_agrees(gpu := described(name))
    if name in SIMULATED:
        assert SIMULATED[name].device_id == gpu["device_id"]


@pytest.mark.slow
@pytest.mark.parametrize("device_id", DISCRETE, ids=hex)
def test_each_card_of_the_table(device_id, stack):
    ours = DISCRETE[device_id]
    like = "a770" if ours.target == "xehpg" else "b70" if device_id >= 0xE220 else "b580"
    revision = 5 if device_id in (0x56A5, 0x56A6) else CARDS[like].revision  # of the smaller chip
    hardware = replace(CARDS[like], device_id=device_id, revision=revision, cores=ours.cores)
    (gpu,) = stack.call([hardware], "describe")["torch"]
    assert_the_table_agrees(gpu)
    assert f"{ours.name} " in gpu["name"].replace("(TM)", "")


def test_the_doctor(card, stack):
    finished = stack.start([card], "-m", "vllm_arc.cli", "doctor", "--json")
    assert finished.returncode == 0, finished.stdout + finished.stderr
    said = {}
    for finding in json.loads(finished.stdout)["findings"]:
        said.setdefault(finding["check"], []).append((finding["level"], finding["message"]))
    level, versions = said["driver"][0]
    assert level == "ok" and "not found" not in versions
    assert said["torch"][0][1].startswith("GPU 0 answers")


@pytest.mark.slow
def test_gpus_of_two_generations_are_numbered_as_the_mask_counts(stack):
    """Level Zero lists the B580 first, and torch offers nothing else."""
    for first, order in (("a770", [0x56A0, 0xE20B]), ("meteor-lake", [0xE20B, 0x7D55])):
        found = stack.call([first, "b580"], "describe")
        assert [gpu["device_id"] for gpu in found["torch"]] == [0xE20B]
        assert [(gpu["number"], gpu["device_id"]) for gpu in found["level_zero"]] == [
            *enumerate(order)
        ]
        (masked,) = stack.call([first, "b580"], "describe", ZE_AFFINITY_MASK="1")["torch"]
        assert masked["device_id"] == order[1]


def test_a_process_that_sees_two_cards_mirrors_its_memory(stack):
    found = stack.call(["b580", "b70"], "one_card", None, False)
    assert (found["card"], found["seen"], found["is mirrored"]) == ("Arc Pro B70", 2, True)


@pytest.mark.parametrize(
    ("cards", "position", "mask", "name", "first"),
    [
        (["b580", "b70"], None, None, "Arc Pro B70", "1"),
        slow(["a770", "b580"], None, None, "Arc B580", "1"),
        slow(["b580", "b70"], 1, "1,0", "Arc B580", "1"),
    ],
)
def test_an_engine_in_the_users_process_sees_one(stack, cards, position, mask, name, first):
    variables = {"ZE_AFFINITY_MASK": mask} if mask else {}
    assert stack.call(cards, "one_card", position, **variables) == {
        "card": name,
        "seen": 1,
        "is mirrored": False,
        "mask": mask,
        "first child's mask": first,
    }
