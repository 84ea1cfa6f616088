"""A dummy step in the runner's own buffers, for capturing a graph and for checking it."""

from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from vllm.forward_context import set_forward_context
from vllm.model_executor.models.interfaces import requires_raw_input_tokens
from vllm.v1.worker.gpu.cudagraph_utils import prepare_inputs_to_capture
from vllm.v1.worker.gpu.input_batch import InputBatch

from vllm_arc.config.recurrent import speculative_pages
from vllm_arc.ops.launch_geometry import ceil_div

_CONTEXT_TOKENS = 3  # tokens that a request has computed already, when a graph is checked


def output_tensors(output: Any) -> list[torch.Tensor]:
    """Returns the hidden states and those kept for a drafter, or a pipeline stage's tensors."""
    if isinstance(output, tuple):
        return [output[0], *output[1]]
    return list(getattr(output, "tensors", {"": output}).values())


class DummyStep:
    """A batch of `tokens` tokens, either all decodes or mixed.

    Until randomize() is called, all its rows are padding, which writes nothing to the KV cache.
    """

    def __init__(self, runner: Any, tokens: int, decode: bool) -> None:
        self._runner, self.tokens, buffers = runner, tokens, runner.input_buffers
        requests = (
            tokens // runner.decode_query_len
            if decode
            else max(min(2, tokens, runner.max_num_reqs), ceil_div(tokens, runner.max_model_len))
        )
        self.requests, self._pages = requests, 0
        self._batch = InputBatch.make_dummy(requests, tokens, buffers)
        self.attention = self._metadata, self._slots = prepare_inputs_to_capture(
            requests,
            tokens,
            runner.model_state,
            buffers,
            runner.block_tables,
            runner.attn_groups,
            runner.kv_cache_config,
            full_cudagraph=decode,
            max_query_len=runner.decode_query_len if decode else None,
        )
        self._embeds = runner.uses_inputs_embeds and runner.is_first_pp_rank
        self._intermediates = (
            None if runner.is_first_pp_rank else runner.intermediate_tensors[:tokens]
        )
        embeddings = runner.model_state.dummy_inputs_embeds(tokens) if self._embeds else None
        takes_ids = (embeddings is None and runner.is_first_pp_rank) or requires_raw_input_tokens(
            runner.model
        )
        self._inputs = {
            "input_ids": buffers.input_ids[:tokens] if takes_ids else None,
            "positions": buffers.positions[:tokens],
            "inputs_embeds": embeddings,
            "intermediate_tensors": self._intermediates,
            **runner.model_state.prepare_dummy_inputs(requests, tokens),
        }

    def context(self, with_attention: bool = True) -> AbstractContextManager[None]:
        """Returns the forward context to run in, with or without the attention metadata."""
        return set_forward_context(
            self._metadata if with_attention else None,
            self._runner.vllm_config,
            num_tokens=self.tokens,
            num_tokens_across_dp=torch.full(
                (self._runner.dp_size,), self.tokens, dtype=torch.int32
            ),
            slot_mapping=self._slots if with_attention else None,
            is_padding=self._runner.input_buffers.is_padding[: self.tokens],
        )

    def forward(self) -> torch.Tensor:
        return self._runner.model(**self._inputs)

    def as_batch(self, idx_mapping: torch.Tensor) -> InputBatch:
        """Returns the step as a drafter takes it. Its requests may have any length."""
        longest = torch.full((self.requests,), self._runner.max_model_len, dtype=torch.int32)
        return replace(self._batch, idx_mapping=idx_mapping, seq_lens_cpu_upper_bound=longest)

    def randomize(self) -> int:
        """Gives the requests other tokens, positions, lengths and pages than the capture had.

        A graph that has baked in any of those then gives a wrong result. No real request uses the
        pages yet. Returns how many of the requests have pages; those are in the first slots.
        """
        runner, generator = self._runner, torch.Generator().manual_seed(self.tokens)
        buffers, tables = runner.input_buffers, runner.block_tables
        ids = buffers.input_ids[: self.tokens]
        ids.copy_(torch.randint(runner.vocab_size, (self.tokens,), generator=generator))
        for tensor in self._intermediates.tensors.values() if self._intermediates else ():
            tensor.copy_(torch.randn(tensor.shape, generator=generator))
        if self._embeds:
            runner.model_state.dummy_inputs_embeds(self.tokens, ids)
        starts = buffers.query_start_loc[: self.requests + 1].cpu().long()
        counts = starts.diff()
        context = min(_CONTEXT_TOKENS, runner.max_model_len - int(counts.max()))
        request = torch.repeat_interleave(counts)
        positions = torch.arange(self.tokens) - starts[request] + context
        self._inputs["positions"].copy_(positions)
        buffers.positions[: self.tokens] = positions  # a drafter's, where the model's have axes
        buffers.seq_lens[: self.requests].copy_(counts + context)

        # A request that finds no room reads page 0, which stays empty, and writes nothing.
        length, drafts = int(counts.max()) + context, runner.num_speculative_steps
        drafted = min(length + (drafts and drafts + 1), runner.max_model_len)
        widths = [
            ceil_div(drafted, group.block_size)
            if group.uses_slot_mapping
            else ceil_div(length, group.block_size) + speculative_pages(runner.vllm_config)
            for group in runner.kv_cache_config.kv_cache_groups
        ]
        live = min(self.requests, (runner.kv_cache_config.num_blocks - 1) // sum(widths))
        self._pages = 1 + live * sum(widths)
        pages = torch.zeros(self.requests, sum(widths), dtype=torch.int64)
        pages[:live] = 1 + torch.arange(live * sum(widths)).view(live, sum(widths))
        for group, table in enumerate(pages.split(widths, dim=1)):
            size = tables.block_sizes[group]
            for rows in (tables.input_block_tables[group], tables.block_tables[group].gpu):
                rows[: self.requests, : widths[group]].copy_(table)
            slots = table[request, positions // size] * size + positions % size
            tables.slot_mappings[group, : self.tokens].copy_(slots.where(request < live, -1))
        return live

    def clear_pages(self) -> None:
        """Zeroes the pages in use, so that a run cannot read what the previous one wrote."""
        for cache in self._runner.kv_caches:
            cache[: self._pages].zero_()
