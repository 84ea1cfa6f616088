"""Measures how many drafts are accepted on real text, and what they do to the speed."""

from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from typing import Any

from vllm_arc.cli.bench.engine import Reply, generate
from vllm_arc.cli.bench.prompts import PROMPTS

Row = dict[str, Any]


def _encode(tokenizer: Any, text: str) -> list[int]:
    """Returns the prompt as a chat, or as it is for a model without a chat template."""
    if not getattr(tokenizer, "chat_template", None):
        return tokenizer.encode(text)
    chat = [{"role": "user", "content": text}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)


def summarize(replies: Sequence[Reply], drafts: int, batch: int) -> Row:
    """Returns the speed and the acceptance after each reply's first token.

    A step gives one token more than it accepts drafts. The acceptance leaves out a reply's last
    step, since the end of the reply may have cut that short.
    """
    steps = [tokens for reply in replies for tokens in reply.steps[1:-1]]
    if not steps:
        raise ValueError(
            "The replies are too short to count drafts. Ask for longer ones by --pairs."
        )
    tokens = sum(sum(reply.steps[1:]) for reply in replies)
    seconds = sum(reply.last - reply.first for reply in replies)
    shares = [sum(count > 1 + draft for count in steps) / len(steps) for draft in range(drafts)]
    return {
        "tokens_per_second": round(batch * tokens / seconds, 1),
        "tokens_per_step": round(sum(steps) / len(steps), 2),
        "accepted_percent": round(100 * sum(shares) / drafts, 1) if drafts else None,
        "accepted_percent_by_draft": [round(100 * share, 1) for share in shares],
    }


def measure(engine: Any, outputs: int, batch: int, temperature: float) -> Iterator[Row]:
    """Yields a row for each kind of text, with replies of at most `outputs` tokens."""
    drafts = engine.vllm_config.num_speculative_tokens
    settings = {"temperature": temperature, "max_tokens": outputs}
    for kind, texts in PROMPTS.items():
        prompts = cycle([_encode(engine.get_tokenizer(), text) for text in texts])
        batches = [list(islice(prompts, batch)) for _ in range(0, len(texts), batch)]
        generate(engine, batches[0], **settings | {"max_tokens": 2 + drafts})  # to warm up
        replies = [reply for some in batches for reply in generate(engine, some, **settings)]
        yield {"text": kind, "drafts": drafts, **summarize(replies, drafts, batch)}


def compare(rows: Sequence[Row]) -> list[Row]:
    """Orders the rows by text, and gives each its speed-up over the one without drafts."""
    plain = {row["text"]: row["tokens_per_second"] for row in rows if not row["drafts"]}
    return [
        row | {"speedup": round(row["tokens_per_second"] / plain[kind], 2)}
        for kind in PROMPTS
        for row in sorted(rows, key=lambda row: row["drafts"])
        if row["text"] == kind
    ]
