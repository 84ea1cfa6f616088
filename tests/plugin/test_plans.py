"""Launch plans fill every card of the table at batch 1, for Llama-3.1-8B's shapes."""

import itertools

import pytest

from tools.isa import CHIPS
from vllm_arc.device.cards import DISCRETE, Card
from vllm_arc.device.manifest import SHIPPED_KERNELS, Manifest
from vllm_arc.ops import attention_geometry, gemm_geometry, launch_geometry
from vllm_arc.ops.packed_gemm import _WIDEST_GROUP

SHAPES = [(28672, 4096), (4096, 14336), (6144, 4096), (4096, 4096)]


@pytest.fixture(params=DISCRETE.values(), ids=lambda card: card.name)
def card(request):
    return request.param


@pytest.fixture
def manifest(card):
    return Manifest.read(SHIPPED_KERNELS / card.target)


@pytest.mark.parametrize(("n", "k"), SHAPES)
def test_gemv_occupies_every_hardware_thread(card, manifest, n, k):
    int4, dense = (manifest.kernels[x] for x in ("gemv_int4_f16_g128_1", "dense_gemv_f16_1"))
    for grid in (
        gemm_geometry.quantized_gemv(card, int4.constants, manifest.tile_columns, 1, n, k),
        gemm_geometry.dense_gemv(card, dense.constants, manifest.subgroup_size, 1, n, k),
    ):
        assert grid.groups * grid.splits >= card.threads
        assert grid.splits * manifest.subgroup_size <= 1024
    assert not int4.large_registers and not dense.large_registers  # that halves the threads


@pytest.mark.parametrize(("kv_heads", "keys"), [(8, 4096), (8, 32768), (2, 65536)])
def test_decode_gives_every_core_32_threads_or_more(card, manifest, kv_heads, keys):
    constants = manifest.kernels["decode_f16_128"].constants
    splits = attention_geometry.decode_splits(card, constants, kv_heads, keys)
    assert splits.available >= splits.wanted
    threads = splits.wanted * kv_heads * constants["subgroups"]
    assert 32 * card.cores <= threads <= card.threads // 2  # the kernel has large registers


def test_decode_plans_no_more_threads_than_large_registers_leave(card, manifest):
    for kernel in manifest.kernels.values():
        if kernel.op in ("decode", "packed_decode"):
            threads = kernel.constants["resident"] * kernel.constants["subgroups"]
            assert threads <= card.threads_per_core >> kernel.large_registers


def test_decode_over_a_quantized_cache_evens_out_its_waves(card, manifest):
    constants = manifest.kernels["packed_decode_f16_128"].constants
    wave = constants["resident"] * card.cores

    def plan(units):
        wanted = attention_geometry.decode_splits(card, constants, units, 8192).wanted
        return wanted, attention_geometry.shortest_split(card, constants, units, wanted)

    assert plan(wave // 2) == (2, 64)
    assert plan(wave) == plan(2 * wave) == plan(10 * wave + 1) == (1, 64)
    assert plan(wave * 3 // 2) == (2, 512)


@pytest.mark.parametrize("k", [96, 384, 4096, 17408])
def test_a_tiled_plan_fits_its_kernel_and_covers_k(card, manifest, k):
    for kernel in manifest.instances("tiled", dtype="f16", format="int4", group=128):
        constants, stages = kernel.constants, -(-k // kernel.constants["depth"])
        for rows, n in itertools.product((17, 40, 65, 129, 512), (64, 4096, 28672)):
            grid = gemm_geometry.tiled_gemm(card, constants, manifest.tile_columns, rows, n, k)
            assert grid.block_rows <= constants["rows"] and grid.teams <= constants["teams"]
            assert grid.block_rows * grid.teams <= constants["slm_rows"]
            # All teams take as many stages, in the last split too, since they share the barriers.
            last = stages - (grid.splits - 1) * grid.split_stages
            assert 0 < last <= grid.split_stages
            assert last % grid.teams == grid.split_stages % grid.teams == 0


def test_work_groups_fit_their_card():
    for chip in CHIPS.values():
        manifest = Manifest.read(SHIPPED_KERNELS / chip.target)
        for kernel in manifest.kernels.values():
            if "head" in kernel.constants:
                # Large registers halve a core's 128 (Xe-HPG) or 64 (Xe2) threads.
                limit = 64 if chip.target == "xehpg" else 32
                assert attention_geometry.attention_subgroups(kernel.constants) <= limit


def test_no_attention_launch_nears_the_job_timeout_at_256k():
    """By the planner's estimate of a core's rate."""
    for card in (*DISCRETE.values(), Card("an integrated GPU", "generic", 4, 128)):
        for target in {card.target, "generic"}:
            manifest = Manifest.read(SHIPPED_KERNELS / target)
            for c in (k.constants for k in manifest.kernels.values() if "head" in k.constants):
                operations = (
                    4 * c.get("teams", 1) * c["tiles"] * manifest.tile_columns * c["head"] << 18
                )
                groups = attention_geometry.groups_per_launch(card, target, operations)
                assert groups >= card.cores
                assert (
                    groups * operations / (card.cores * attention_geometry.CORE_OPERATIONS[target])
                    <= 1
                )


def test_dividers_are_exact_below_two_to_the_31():
    for d in (*range(1, 130), 1056, 65535, 65537, 2**31 - 1):
        shift, multiplier = divmod(launch_geometry.divider(d), 2**32)
        last = (2**31 - 1) // d * d
        for n in (0, d - 1, d, last - 1, last, 2**31 - 1):
            assert 2 * n * multiplier >> 32 + shift == n // d


def test_no_gemv_is_wider_than_its_gated_epilogue_assumes(manifest):
    """The up half of the outputs must begin at a work-group's boundary, in every tiling."""
    tilings = {k.constants["tiles"] for k in manifest.kernels.values() if k.op.startswith("gemv_")}
    assert tilings
    assert all(_WIDEST_GROUP % (tiles * manifest.tile_columns) == 0 for tiles in tilings)


@pytest.mark.parametrize(("groups", "ratio", "head_size"), [(8, 8, 64), (1, 48, 64), (8, 16, 80)])
def test_a_mamba_step_takes_more_heads_until_it_is_one_wave(
    card, manifest, groups, ratio, head_size
):
    constants, spans = manifest.kernels["mamba_step_f16_1_128"].constants, []
    for sequences in (1, 2, 8, 64):
        grid = launch_geometry.mamba_step(
            card, constants, manifest.subgroup_size, sequences * groups, ratio, head_size
        )
        assert ratio % grid.span == 0 and grid.span * head_size <= constants["value_dims"]
        assert grid.norms == (sequences * groups * ratio // grid.span <= 2 * card.cores)
        spans.append(grid.span)
    assert spans == sorted(spans) and 2 * spans[-1] * head_size > constants["value_dims"]
