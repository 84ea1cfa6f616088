"""Times the requests of `vllm-arc bench` on an engine in this process."""

import random
import statistics
from collections import Counter
from collections.abc import Sequence
from typing import Any

from vllm_arc.cli.bench import drafts, prompts
from vllm_arc.cli.bench.engine import generate, parse, running, speculates, with_drafts
from vllm_arc.config import sizing
from vllm_arc.device import current_device


def _round(engine: Any, inputs: int, outputs: int, batch: int) -> tuple[float, float]:
    """Returns the mean seconds to a request's first token, and between its later tokens."""
    tokens = range(engine.model_config.get_vocab_size())
    drawn = [random.Random(seed).choices(tokens, k=inputs) for seed in range(batch)]
    replies = generate(engine, drawn, temperature=0, max_tokens=outputs, ignore_eos=True)
    to_first = statistics.mean(reply.first for reply in replies)
    return to_first, (statistics.mean(reply.last for reply in replies) - to_first) / (outputs - 1)


def measure(
    model: str,
    options: Sequence[str],
    pairs: Sequence[tuple[int, int]],
    batch: int,
    rounds: int,
    draft_counts: Sequence[int] = (),
    temperature: float = 0.0,
) -> dict[str, Any]:
    """Returns the result that `--json` prints, with a row for each (input, output) token count.

    If the engine drafts, real text is measured too: with its own number of drafts, with none, and
    with each of `draft_counts`.
    """
    current_device()  # says at once if there is no card
    needed = max(map(sum, pairs))
    reply = max(outputs for _, outputs in pairs)
    for_text = prompts.MAX_TOKENS + reply
    settings = parse(model, options, max(needed, for_text), batch)
    reads_text = (
        speculates(settings)
        and not settings.skip_tokenizer_init
        and not 0 < settings.max_model_len < for_text
    )
    if draft_counts and not reads_text:
        raise ValueError(
            f"--drafts needs a --speculative-config after --, a tokenizer, and --max-model-len "
            f"{for_text} or more."
        )
    settings = settings if reads_text else parse(model, options, needed, batch)
    with running(settings, needed, batch) as engine:
        footprint = sizing.footprint(engine.vllm_config)
        own_count = engine.vllm_config.num_speculative_tokens
        measured = []
        for inputs, outputs in pairs:
            _, *times = (_round(engine, inputs, outputs, batch) for _ in range(rounds + 1))
            first, between = map(statistics.median, zip(*times, strict=True))
            peak = max(engine.collective_rpc("peak_memory"))
            measured.append((inputs, outputs, first, between, peak))
        ranks = engine.collective_rpc("bandwidth_facts")
        on_text = list(drafts.measure(engine, reply, batch, temperature)) if reads_text else []
    for count in sorted({0, *draft_counts} - {own_count}) if reads_text else ():
        del engine
        settings = with_drafts(parse(model, options, for_text, batch), count)
        with running(settings, for_text, batch) as engine:
            on_text += drafts.measure(engine, reply, batch, temperature)
    bandwidth = sum(rank["bandwidth"] for rank in ranks)
    weight_bytes = sum(rank["weight_bytes"] for rank in ranks)
    rows = []
    for inputs, outputs, first, between, peak in measured:
        kv_bytes = footprint.kv_bytes(inputs + outputs // 2) if footprint else 0  # of one rank
        step_bytes = weight_bytes + len(ranks) * batch * kv_bytes
        rows.append(
            {
                "input_tokens": inputs,
                "output_tokens": outputs,
                "batch": batch,
                "first_token_ms": round(1e3 * first, 1),
                "next_token_ms": round(1e3 * between, 2),
                "tokens_per_second": round(batch / between, 1),
                "peak_memory_gib": round(peak / 2**30, 2),
                "bandwidth_percent": round(100 * step_bytes / between / (bandwidth * 1e9), 1),
            }
        )
    how = "rated" if all(rank["is_rated"] for rank in ranks) else "measured by a copy"
    cards = Counter(rank["card"] for rank in ranks)
    return {
        "model": model,
        "card": " and ".join(f"{n} x " * (n > 1) + card for card, n in cards.items()),
        "bandwidth": f"{bandwidth:.0f} GB/s {how}" + " in all" * (len(ranks) > 1),
        "rows": rows,
        "drafts": drafts.compare(on_text),
    }
