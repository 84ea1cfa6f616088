"""Seeded calls of the functions through which vLLM's runner launches its kernels.

Each case returns every tensor that the call may change. test_against_vllm.py runs them on our
kernels; `python -m tests.runner.cases FILE` runs them on vLLM's own, under Triton's interpreter.
"""

import sys
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import torch

from benchmarks.turboquant import vllm_decode
from vllm_arc.device import current_device
from vllm_arc.ops.kv_cache_formats import FORMATS
from vllm_arc.patches.torch_api import torch_replacements

SLOTS, LONGEST, VOCABULARY = 8, 1400, 2500
ROWS = [5, 0, 7, 2]  # the request slot of each row of the batch
SEEDS = range(3)
CASES = {}
TURBOQUANT = [name for name in FORMATS if name.startswith("turboquant")]


def case(function):
    CASES[function.__name__] = function
    return function


def runner(name):
    return import_module(f"vllm.v1.worker.gpu.{name}")


def on_device(values, dtype=None):
    return torch.as_tensor(values, dtype=dtype).to(current_device().torch_device)


def ints(values):
    return on_device(values, torch.int32)


def randint(low, high, *shape, dtype=torch.int32):
    return on_device(torch.randint(low, high, shape), dtype)


def floats(choices):
    return on_device([choices[i] for i in torch.randperm(SLOTS) % len(choices)], torch.float32)


def logits(rows=4, dtype=torch.float32):
    return on_device(torch.randn(rows, VOCABULARY + 12) * 3, dtype)[:, :VOCABULARY]


def batch():
    """A decode, a decode with drafts, the end of a prompt and the middle of one."""
    q_lens = torch.tensor([1, 3, int(torch.randint(1, 40, ())), 1100])
    computed = torch.randint(50, 200, (SLOTS,))
    prefill = computed - 20
    prefill[7], prefill[2] = computed[7] + q_lens[2], computed[2] + q_lens[3] + 1
    return SimpleNamespace(
        rows=on_device(ROWS),
        starts=ints([0, *q_lens.cumsum(0)]),
        tokens=int(q_lens.sum()),
        computed=ints(computed),
        prefill=ints(prefill),
        seq_lens=ints(computed[ROWS] + q_lens),
        history=randint(0, VOCABULARY, SLOTS, LONGEST),
        cu_logits=ints([0, 1, 4, 5, 6]),
    )


def logits_rows():
    """The request and the draft depth of each of the six rows of logits in batch()."""
    return on_device([5, 0, 0, 0, 7, 2]), ints([0, 0, 1, 2, 0, 0])


@case
def staged_writes():
    results = []
    for dtype in (torch.int32, torch.int64, torch.float32):
        tensor = runner("buffer_utils").StagedWriteTensor(
            (SLOTS, LONGEST), dtype, current_device().torch_device
        )
        for row, start, length in ((3, 0, 1300), (0, 17, 1), (7, 1390, 10)):
            tensor.stage_write(row, start, (torch.randn(length) * 1e6).to(dtype).tolist())
        tensor.apply_write()
        results.append(tensor.gpu)
    return results


def _block_tables(page_sizes, **options):
    widths = [-(-LONGEST // size) for size in page_sizes]
    where = current_device().torch_device
    tables = runner("block_table").BlockTables(page_sizes, SLOTS, 1200, widths, where, **options)
    for slot in ROWS:
        tables.append_block_ids(slot, [torch.randint(1, 9999, (w,)).tolist() for w in widths], True)
    tables.apply_staged_writes()
    for stale in tables.input_block_tables:
        stale.fill_(77)
    b, positions = batch(), randint(0, LONGEST, 1200, dtype=torch.int64)
    gathered = tables.gather_block_tables(b.rows, 6, num_computed_tokens=b.computed)
    b.rows[1] = -1
    tables.compute_slot_mappings(b.rows, b.starts, positions, b.tokens)
    return [*gathered, tables.slot_mappings]


@case
def one_block_table():
    return _block_tables([16])


@case
def several_block_tables():
    return _block_tables(
        [16, 48, 128], sliding_window_reach=[30, 0, 0], slot_mapping_enabled=[True, True, False]
    )


@case
def step_inputs():
    module, b = runner("input_batch"), batch()
    ids, upcoming = randint(0, 9, b.tokens + 3), randint(0, 9, 3, SLOTS)
    positions, seq_lens = randint(0, 9, b.tokens + 3, dtype=torch.int64), randint(1, 9, SLOTS)
    last, drafts = (randint(0, VOCABULARY, SLOTS, n, dtype=torch.int64) for n in (1, 2))
    module.prepare_prefill_inputs(ids, upcoming, b.rows, b.starts, b.history, b.prefill, b.computed)
    module.prepare_pos_seq_lens(b.rows, b.starts, b.computed, positions, seq_lens)
    indices = module.combine_sampled_and_draft_tokens(
        ids, b.rows, last, b.starts, seq_lens, b.prefill, drafts, b.cu_logits, 6
    )
    return [ids, upcoming, positions, seq_lens, indices]


@case
def step_results():
    module, b = runner("input_batch"), batch()
    sampled, rejected = module.get_num_sampled_and_rejected(
        ints([1, 2, 1, 1]), b.seq_lens, b.cu_logits, b.rows, b.prefill
    )
    last, tokens = (randint(0, 4, *shape, dtype=torch.int64) for shape in ((SLOTS, 1), (4, 3)))
    counts, lens = randint(0, 3, SLOTS, VOCABULARY), randint(10, 90, SLOTS)
    module.post_update_num_computed_tokens(b.rows, b.computed, b.starts)
    for tally, starts in ((counts, b.starts), (None, None)):
        module.post_update(
            b.rows, b.computed, last, tally, tokens, sampled, rejected, starts, b.history, lens
        )
        b.rows[0] = -1
    return [sampled, rejected, b.computed, last, counts, b.history, lens]


@case
def gumbel_sampling():
    results = []
    for dtype, divide in ((torch.float32, False), (torch.float16, True), (torch.bfloat16, True)):
        rows = on_device([*range(SLOTS), 3, 3, -1])
        seeds = randint(-(2**62), 2**62, SLOTS, dtype=torch.int64)
        positions = randint(0, 99999, len(rows), dtype=torch.int64)
        arguments = logits(len(rows), dtype), rows, floats([0, 0.7, 1, 2.5]), seeds, positions
        results.append(runner("sample.gumbel").gumbel_sample(*arguments, divide, False))
    return results


@case
def temperature_and_min_p():
    values, rows = logits(), on_device(ROWS)
    runner("sample.gumbel").apply_temperature(values, rows, floats([0, 1, 0.6, 1.7]))
    runner("sample.min_p").apply_min_p(values, rows, floats([0, 0.05, 0.5, 1]))
    return [values]


@case
def top_k_and_top_p():
    module = import_module("vllm.v1.sample.ops.topk_topp_sampler")
    # vLLM's Triton version approximates; its torch one is exact.
    apply = module.apply_top_k_top_p_pytorch if __name__ == "__main__" else module.apply_top_k_top_p
    return [apply(logits().contiguous(), ints([1, 40, VOCABULARY, 9]), floats([0.9, 0.5])[:4])]


@case
def penalties():
    module, b, (rows, depth) = runner("sample.penalties"), batch(), logits_rows()
    bits, counts = randint(1, 99, SLOTS, -(-VOCABULARY // 32)), randint(0, 2, SLOTS, VOCABULARY)
    b.history %= 300
    module.bincount(b.rows, b.history, b.prefill - 15, b.prefill, bits, counts, LONGEST)
    values, strengths = logits(6), [floats([x, 0.5, 1.4]) for x in (1, 0, 0)]
    module.apply_penalties(values, rows, randint(0, 300, 6), depth, *strengths, bits, counts)
    return [bits, counts, values]


@case
def logit_bias():
    def lists(width):
        return ints(torch.stack([torch.randperm(1024)[:width] for _ in range(SLOTS)]))

    values, stops = logits(SLOTS), lists(128)
    values[6:] = -torch.inf  # as after a grammar that allows only stopping
    values[6:].scatter_(1, stops[6:, :2].long(), 1.5)
    runner("sample.logit_bias").apply_logit_bias(
        values,
        on_device(range(SLOTS)),
        on_device([10] * SLOTS),
        *(ints([0, 5, 1024, 0, 0, 300, 0, 0]), lists(1024)),
        *(ints([0, 9, 900, 3, 0, 0, 0, 0]), lists(1024), on_device(torch.randn(SLOTS, 1024))),
        ints([0, 12, 12, 11, 12, 50, 50, 50]),
        *(ints([0, 3, 128, 3, 3, 0, 4, 4]), ints([0, 1, 0, 1, 1, 0, 1, 0]), stops),
        True,
    )
    return [values]


@case
def bad_words():
    (rows, depth), values = logits_rows(), logits(6)
    # With two tokens to choose from, many words match; their last tokens are distinct.
    lengths = torch.randint(1, 5, (SLOTS, 20))
    offsets = torch.nn.functional.pad(lengths.cumsum(1), (1, 0))
    words = torch.randint(2, (SLOTS, 80)).scatter_(1, offsets[:, 1:] - 1, lengths.cumsum(1) + 5)
    prompts = randint(5, 9, SLOTS)
    runner("sample.bad_words").apply_bad_words(
        values,
        rows,
        *(ints(words), ints(offsets), randint(15, 21, SLOTS)),
        *(randint(0, 2, SLOTS, 40), prompts, prompts + randint(0, 6, SLOTS)),
        *(randint(0, 2, 6), depth, 20),
    )
    return [values]


@case
def thinking_budget():
    results = []
    for _ in range(4):
        (rows, depth), values = logits_rows(), logits(6)
        runner("sample.thinking_budget").apply_thinking_budget(
            values,
            *(on_device(ROWS), rows, randint(-1, 4, SLOTS)),
            *(randint(0, 3, SLOTS, 40), randint(1, 40, SLOTS), randint(0, 3, 6), depth),
            *(ints([-1] * SLOTS), ints([-1] * SLOTS), ints([0] * SLOTS)),
            *(ints([0, 1]), ints([2, 2]), ints([1, 0, 2, 2])),
        )
        results.append(values)
    return results


@case
def grammar_bitmask():
    results = []
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        where, values = current_device().torch_device, logits(6, dtype)
        worker = runner("structured_outputs").StructuredOutputsWorker(12, VOCABULARY, where, 3)
        masks = torch.randint(-(2**31), 2**31, (6, -(-VOCABULARY // 32))).numpy().astype(np.int32)
        step = SimpleNamespace(req_ids=list("abcd"), cu_num_logits=batch().cu_logits)
        worker.apply_grammar_bitmask(values, step, ["c", "b"], masks)
        results.append(values)
    return results


@case
def logprobs():
    module, results = runner("sample.logprob"), []
    state = module.LogprobTokenIdsState(SLOTS, current_device().torch_device)
    state.add_request(7, SimpleNamespace(logprob_token_ids=[4, 900, 31]))
    state.apply_staged_writes()
    for top, custom in ((5, 0), (0, 0), (5, 3), (2, 3), (0, 3), (3, 0), (3, 3), (1030, 0)):
        sampled = randint(0, VOCABULARY, 4, dtype=torch.int64)
        scores = module.compute_topk_scores(
            logits(), top, sampled, None, state, on_device(ROWS), custom, logits_mode=top == 3
        )
        results += [scores.logprob_token_ids, scores.logprobs, scores.selected_token_ranks]
    return results


@case
def prompt_logprob_targets():
    b = batch()
    targets = runner("sample.prompt_logprob").get_prompt_logprobs_token_ids
    return [targets(b.tokens, b.starts, b.rows, b.computed, b.history)]


@case
def positions_along_three_axes():
    b, where = batch(), current_device().torch_device
    state = runner("mm.rope").RopeState(3, SLOTS, 1200, LONGEST, where)
    state.prefill_positions.gpu.copy_(randint(0, 999, 3 * SLOTS, LONGEST))
    state.prefill_delta.np[:] = torch.randint(-40, 0, (SLOTS,))
    state.prefill_delta.copy_to_uva()
    lengths = b.starts.diff().tolist()
    positions = torch.cat(
        [int(b.computed[r]) + torch.arange(n) for r, n in zip(ROWS, lengths, strict=True)]
    )
    state.prepare_positions(b.rows, b.starts, b.prefill, on_device(positions))
    return [state.positions]


@case
def rows_of_drafts():
    b = batch()
    owners, depths = runner("input_batch").expand_idx_mapping(b.rows, 6, b.cu_logits, 3)
    tokens, positions = randint(0, VOCABULARY, 20), randint(0, 200, 20, dtype=torch.int64)
    gather = runner("spec_decode.rejection_sampler").gather_draft_sampled
    indices = on_device([0, 3, 4, 5, 9, 19])
    return [owners, depths, *gather(tokens, positions, indices, owners, depths, b.prefill)]


def verified_step():
    """batch() as a drafter sees it, with one draft rejected, and the drafter's own buffers."""
    b = batch()
    q_lens, buffers = b.starts.diff().cpu(), SimpleNamespace()
    firsts = b.computed.cpu()[ROWS]
    positions = torch.cat(
        [first + torch.arange(n) for first, n in zip(firsts, q_lens, strict=True)]
    )
    step = SimpleNamespace(
        num_reqs=4,
        num_tokens=b.tokens,
        idx_mapping=b.rows,
        query_start_loc=b.starts,
        query_start_loc_np=b.starts.cpu().numpy(),
        num_scheduled_tokens=q_lens.numpy(),
        seq_lens=b.seq_lens,
        input_ids=randint(0, VOCABULARY, b.tokens),
        positions=on_device(positions),
    )
    buffers.input_ids, buffers.positions = randint(1, 9, 1200), randint(1, 9, 1200).long()
    buffers.query_start_loc, buffers.seq_lens = randint(1, 9, SLOTS + 1), randint(1, 9, SLOTS)
    buffers.is_padding = randint(0, 2, 1200).bool()
    return step, ints([0, 1, 0, 0]), randint(0, VOCABULARY, SLOTS, 1).long(), buffers


@case
def inputs_of_a_draft_model():
    step, rejected, last, buffers = verified_step()
    indices, longest = randint(1, 9, SLOTS).long(), int(step.seq_lens.max())
    runner("spec_decode.standalone_ar.speculator").prepare_prefill_inputs(
        buffers, step, last, rejected, buffers.input_ids, buffers.positions, indices, SLOTS, longest
    )
    return [*vars(buffers).values(), indices]


@case
def inputs_of_dflash():
    results = []
    for from_anchor in (False, True):
        step, rejected, last, buffers = verified_step()
        written = [randint(1, 9, n).long() for n in (1200, 1200, 1200, *[SLOTS * 5] * 3)]
        written += [floats([9]), randint(1, 9, SLOTS).long()]
        given = ints([1, 2, 1, 0]), rejected, last, randint(0, VOCABULARY, 1, SLOTS)
        given += floats([0, 0.5, 2]), randint(0, 999, SLOTS).long(), randint(0, 9, SLOTS, 44)
        sizes = 32, 48, 0, 1, 1, 77, 6 - from_anchor, 5, SLOTS, 1200, LONGEST
        runner("spec_decode.dflash.speculator").prepare_dflash_inputs(
            buffers, *written, step, *given, *sizes, from_anchor
        )
        results += [*vars(buffers).values(), *written]
    return results


def turboquant_problem():
    """Queries, keys, values, slots, the page table and the length."""
    torch.manual_seed(0)
    # Exact in FP8, to which Triton's interpreter does not round as a GPU does.
    values = (
        torch.randn(n, heads, 64).to(torch.float8_e4m3fn) for n, heads in ((1, 2), (32, 1), (32, 1))
    )
    tensors = (on_device(x.half()) for x in values)
    return *tensors, on_device(torch.arange(32)), ints([[0, 1]]), ints([29])


def run(name, seed):
    torch.manual_seed(seed)
    return [tensor.cpu() for tensor in CASES[name]()]


if __name__ == "__main__":
    for owner, attribute, replacement in torch_replacements(current_device()):
        setattr(owner, attribute, replacement)
    results = {(name, seed): run(name, seed) for name in CASES for seed in SEEDS}
    results |= {name: vllm_decode(name, *turboquant_problem())().cpu() for name in TURBOQUANT}
    torch.save(results, sys.argv[1])
