"""`make estimate --rates`, on a report of a card that behaves as the pessimistic model does."""

import json

import pytest

from tests.simulator.test_estimate import estimate
from tests.support.marks import slow
from tools.estimate import measured_rates, rates
from tools.estimate.device import EstimatingDevice
from vllm_arc.cli.report import markdown
from vllm_arc.cli.report.microbenchmarks import MICROBENCHMARKS

FIGURES = {
    "local_latency": 20,
    "l1_latency": 35,
    "l2_latency": 130,
    "dram_latency": 390,
    "l1_bandwidth": 7300,
    "l2_bandwidth": 1800,
    "dram_bandwidth": 228,
    "vector_rate": 14.6,
    "tile_rate": 116,
    "row_tile_rate": 29,
    "launch_time": 3000,
    "library_rate": 80,
}
B60 = {"card": "Arc Pro B60", "kernels": "xe2", "cores": 20, "rated_bandwidth": 456}


def report(figures=FIGURES, **changes):
    found = {name: {"meaning": name, "value": x, "unit": ""} for name, x in figures.items()}
    return markdown.render({"rates": {"version": 1, **B60, "rates": found, **changes}}, {})


@pytest.mark.parametrize("card", ["b580", slow("a770")], ids="simulated-{}".format)
def test_the_microbenchmarks_recover_the_rates_that_they_ran_at(card):
    device = EstimatingDevice(card)
    # The model starts with empty caches, so a probe of a cache must first pass over all its lines.
    steps = {"l2_latency": 16384, "l2_bandwidth": 128}
    steps |= dict.fromkeys(("local_latency", "l1_latency", "l1_bandwidth"), 64)
    with device.in_use():
        figures = {
            name: measured_rates.modelled(device, name, steps.get(name, 8)).pessimistic
            for name in MICROBENCHMARKS
        }
    found = measured_rates.derive(card, FIGURES | figures)
    del found["launch_gap"], found["library_share"]
    expected = {name: rates.RATES[name].of(device.simulated, "pessimistic") for name in found}
    assert len(found) == 10 and found == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_report_that_was_pasted_and_saved_again(encoding, tmp_path):
    pasted = "From my card:\n\n" + report().replace("\n", " \n> ")
    (path := tmp_path / "report.md").write_text(pasted, encoding, newline="\r\n")
    assert measured_rates.read(path) == ("b580", FIGURES)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (markdown.render({}, {}), "no microbenchmarks"),
        (report()[:-400], "not a whole report"),
        (report(version=2), "unknown version 2"),
        (report({"l1_latency": 3}), "lacks 'local_latency'"),
        (report(FIGURES | {"tile_rate": 0}), "not a positive number"),
        (report(cores=18), "Arc Pro B60 .* simulated cards are a770"),
        (report(kernels="generic"), "with the generic kernels"),
    ],
    ids=range(7),
)
def test_an_unusable_report_is_refused(text, cause, tmp_path):
    (path := tmp_path / "report.md").write_text(text)
    with pytest.raises(ValueError, match=cause):
        measured_rates.read(path)


@pytest.mark.slow
def test_a_card_with_half_its_bandwidth(tmp_path):
    (path := tmp_path / "report.md").write_text(report())
    result = json.loads(estimate("--rates", path, "--cases", "^int4 1x28672", "--json").stdout)
    (case,) = result["cases"]
    assert case["card"] == "b580" and all(0.4 < x < 0.5 for x in case["share"].values())
    assert "vllm-arc report" in result["rates"]["dram_share"]["source"]
