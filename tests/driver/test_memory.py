"""What Intel's runtime and driver do with the memory that sleep mode frees, and with pinned RAM."""

import pytest

from tests.support.marks import slow


@pytest.mark.parametrize("card", ["a770", slow("b580")])
def test_freed_memory_goes_back_to_linux_and_graphs_can_be_captured_again(card, stack):
    """Battlemage's driver keeps some for reuse, until a thread of its own finds it unused."""
    result = stack.call([card], "sleeping")
    print(result)
    for found in result["rounds"]:
        assert found["awake"] > 7 << 30 > 20 * result["asleep"]
        assert (found["replays"], found["references"]) == ([10], 0)


@pytest.mark.parametrize("card", [slow("a770"), "b580"])
def test_a_large_table_is_pinned_in_the_hosts_memory(card, stack):
    found = stack.call([card], "host_memory")
    assert found.pop("on the card") < 0.01
    assert found == {"last byte": 7, "launched": 1, "address": "0000:03:00.0"}
