"""Counts are exact, and are held. Estimated times are only reported, so none is asserted here."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tools.estimate import counts, models, rates, sampling
from tools.estimate.launches import Estimate, Outcome
from tools.simulator.cards import CARDS


def estimate(*arguments):
    command = [sys.executable, "-m", "tools.estimate", *arguments]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)


@pytest.mark.parametrize("card", counts.RECORDED_CARDS, ids="simulated-{}".format)
def test_no_count_gets_worse(card):
    record, compiler = counts.recorded(), counts.CountingDevice(card).driver
    assert list(counts.worse(counts.count_all(card), record["cards"][card])) == [], (
        f"The record is of {record['compiler']}, and this is {compiler}. If the change is worth "
        "it, or the compiler's doing, run `make estimate ARGS=--record`."
    )


def test_what_counts_as_worse():
    before = {"gemv": {"kernel": "a", "movs_per_useful_dpas": 2.0, "resident_threads": 32}}

    def found(**changes):
        return list(counts.worse({"gemv": before["gemv"] | changes}, before))

    assert found() == found(kernel="b", movs_per_useful_dpas=1.0, resident_threads=64) == []
    assert found(movs_per_useful_dpas=2.01) == ["gemv: movs_per_useful_dpas went from 2.0 to 2.01"]
    assert found(resident_threads=16) == ["gemv: resident_threads went from 32 to 16"]
    assert list(counts.worse(before, {})) == ["gemv: it is not recorded"]


def test_the_rates_give_each_cards_rated_peak():
    """In TFLOP/s of 16-bit values, which is half the rated int8 TOPS."""
    peaks = {name: rates.peak_operations(card) / 1e12 for name, card in CARDS.items()}
    assert peaks == pytest.approx({"a770": 275 / 2, "b580": 233 / 2, "b70": 367 / 2}, rel=0.005)


@pytest.mark.parametrize(("groups", "count"), [(7, 7), (80, 4), (9216, 16), (100, 99)])
def test_a_sample_is_even(groups, count):
    chosen = sampling.spread(groups, count)
    assert all(
        i * groups // count <= group < (i + 1) * groups / count for i, group in enumerate(chosen)
    )
    if groups > 64 * count:  # it does not fall in step with a short period of the grid
        assert {group % 4 for group in chosen} == {0, 1, 2, 3}


def test_two_periods_of_layers_stand_for_all():
    def repeated(step, periods):
        launches = [Estimate(name, *[Outcome(1, "")] * 2) for name in step]
        return "".join(launch.kernel for launch in models.with_all_layers(launches, periods))

    assert repeated("wwe" + "nqadnud" * 2 + "nh", 5) == "wwe" + "nqadnud" * 5 + "nh"
    with pytest.raises(ValueError, match="do not repeat"):
        repeated("wwenqadnudh", 5)


@pytest.mark.slow
def test_the_command(tmp_path):
    cases = "--cases", "^moe int4 1$|^int4 129x|^fp8 cache 1x", "--cards", "b580"
    report = json.loads(estimate(*cases, "--json", "--profile", tmp_path).stdout)
    assert "estimates" in report["caveat"] and all(
        one["source"] for one in report["rates"].values()
    )
    kernels = {
        one["case"]: {launch["kernel"] for launch in one["launches"]} for one in report["cases"]
    }
    assert kernels == {
        "moe int4 1": {"route_bf16_128", "experts_int4_bf16_g128_1"},
        "fp8 cache 1x32768": {"packed_decode_bf16_128", "merge_splits_bf16"},
        "int4 129x28672x4096": {"dequantize_int4_bf16", "oneDNN GEMM"},
    }
    for one in report["cases"]:
        assert (
            one["seconds"].keys() == one["share"].keys() == one["binds"].keys() == {*rates.OUTLOOKS}
        )
    assert "serial waits" in (tmp_path / "b580" / "packed_decode_bf16_128.asm").read_text()


def test_a_gemm_is_held_to_its_roofline():
    result = estimate("--gemms", "8B out, 1 rows", "--cards", "b580", "--json")
    (point,) = json.loads(result.stdout)["gemms"]
    size = 4096 * 4096 * (0.5 + 2 / 128) + 2 * 4096 * 2
    assert point["bound"] == pytest.approx(size / 456e9)
    assert [launch["kernel"] for launch in point["launches"]] == ["gemv_int4_bf16_g128_1"]


def test_a_pattern_that_matches_nothing_lists_what_there_is():
    result = estimate("--models", "Mistral")
    assert result.returncode == 2 and "Llama-3.1-8B" in result.stderr


@pytest.mark.slow
def test_a_model_and_the_calibration():
    report = json.loads(
        estimate("--models", "Llama", "--cards", "b580", "--check", "--json").stdout
    )
    (model,) = report["models"]
    decode = model["steps"]["decode at 512"]
    # Nine launches in each of 32 layers, and a few around them.
    assert 0 < decode["launches"] - 9 * 32 < 32 and model["fits"] and model["published"]
    assert {"gemv_int4_bf16_g128_1", "qk_norm_rope_kv_write_bf16"} <= decode[
        "seconds_by_kernel"
    ].keys()
    assert any("Intel's attention" in one["what"] for one in report["calibration"])
