import pytest

from vllm_arc.selftest import checks


@pytest.mark.usefixtures("each_device")
def test_each_microbenchmark_does_the_work_that_it_counts():
    results = [checks.run(check) for check in checks.checks(()) if check.family == "probes"]
    assert [result.error for result in results] == [0, 0, 0]
