"""The references for sampling and for log-probabilities."""

import torch

from vllm_arc.ops.sampling import Noise, Penalties, Truncation

_WORD = 0xFFFFFFFF


def top_k_top_p(
    logits: torch.Tensor, top_k: torch.Tensor | None, top_p: torch.Tensor | None
) -> torch.Tensor:
    """Returns the logits, with minus infinity for the tokens that are cut."""
    if top_k is not None:
        ordered = logits.sort(descending=True).values
        logits = logits.masked_fill(logits < ordered.gather(1, top_k[:, None] - 1), -torch.inf)
    if top_p is not None:
        ordered = logits.sort(descending=True).values
        short = (ordered.softmax(-1).cumsum(-1)[:, :-1] < top_p[:, None]).sum(-1, keepdim=True)
        cut = (logits < ordered.gather(1, short)) & (top_p[:, None] < 1)
        logits = logits.masked_fill(cut, -torch.inf)
    return logits


def _rotated(word: torch.Tensor, by: int) -> torch.Tensor:
    return (word << by | word >> 32 - by) & _WORD


def gumbel_noise(seeds: torch.Tensor, positions: torch.Tensor, vocabulary: int) -> torch.Tensor:
    """Returns the noise [rows, vocabulary] of `seeds` and `positions` [rows], by MurmurHash3."""
    state = torch.zeros((), dtype=torch.int64)
    seeds, tokens = seeds[:, None], torch.arange(vocabulary, device=seeds.device)
    for word in (seeds, seeds >> 32, positions[:, None], tokens):
        mixed = _rotated(word * 0xCC9E2D51 & _WORD, 15) * 0x1B873593 & _WORD
        state = _rotated(state ^ mixed, 13) * 5 + 0xE6546B64 & _WORD
    state = state ^ 16
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        state = (state ^ state >> shift) * factor & _WORD
    uniform = (state >> 16) * 2.0**-16 + ((state & 0xFFFF) + 0.5) * 2.0**-32
    return -(-(-uniform.clamp(max=1 - 2.0**-24)).log1p()).log()


def process_logits(
    logits: torch.Tensor,
    idx_mapping: torch.Tensor,
    temperatures: torch.Tensor,
    penalties: Penalties | None = None,
    truncation: Truncation | None = None,
) -> torch.Tensor:
    """Returns the float32 logits that draw() chooses from, for rows that follow no draft."""
    logits, tokens = logits.float(), torch.arange(logits.shape[1], device=logits.device)
    if penalties:
        repetition, frequency, presence = (x[idx_mapping, None] for x in penalties[:3])
        counts = penalties.output_counts[idx_mapping]
        in_prompt = penalties.prompt_bits[idx_mapping][:, tokens // 32] >> tokens % 32 & 1
        repeated = torch.where(logits > 0, logits / repetition, logits * repetition)
        logits = torch.where(counts + in_prompt > 0, repeated, logits)
        logits = logits - frequency * counts - presence * (counts > 0)
    temperature = temperatures[idx_mapping, None]
    logits = logits / temperature.masked_fill(temperature == 0, 1)
    if truncation:
        top_k, top_p, min_p = (None if x is None else x[idx_mapping] for x in truncation[:3])
        if min_p is not None:
            lowest = logits.amax(1, keepdim=True) + min_p[:, None].log()
            logits = logits.masked_fill(logits < lowest, -torch.inf)
        logits = top_k_top_p(logits, None if top_k is None else top_k.long(), top_p)
    return logits


def draw(
    logits: torch.Tensor,
    idx_mapping: torch.Tensor,
    noise: Noise,
    penalties: Penalties | None = None,
    truncation: Truncation | None = None,
) -> torch.Tensor:
    temperatures, seeds, positions, logits_indices = noise
    assert temperatures is not None and seeds is not None and positions is not None
    logits = process_logits(logits, idx_mapping, temperatures, penalties, truncation)
    positions = positions if logits_indices is None else positions[logits_indices]
    gumbel = gumbel_noise(seeds[idx_mapping], positions, logits.shape[1])
    return (logits + gumbel * (temperatures[idx_mapping, None] != 0)).argmax(1)


def top_logprobs(
    logits: torch.Tensor, chosen: torch.Tensor, k: int, normalize: bool = True
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    logits, chosen = logits.float(), chosen[:, None]
    tokens = torch.cat([chosen, logits.sort(descending=True, stable=True).indices[:, :k]], 1)
    scores = logits.log_softmax(1) if normalize else logits
    return tokens, scores.gather(1, tokens), (logits >= logits.gather(1, chosen)).sum(1)
