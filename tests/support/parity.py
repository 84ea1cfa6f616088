"""The oracle of the engine tests: log-probabilities against Transformers in float32."""

import copy
import math
from dataclasses import dataclass

import torch

from tests.support.engines import generate
from vllm_arc.device import current_device

# In fp16: of the mean over all positions, and of any one log-probability.
FP16_ERROR, FP16_WORST = 0.02, 0.1
# In bf16, as multiples of the error that Transformers itself has in that dtype on the same tokens.
# Two right runs round differently, and a largest value varies more than a mean does.
BF16_MEAN_RATIO, BF16_WORST_RATIO = 1.5, 2.5
_ROUTERS = ("gate", "router")


@dataclass
class Reply:
    """The log-probabilities that the engine gave at each position of one request."""

    tokens: list[int]
    prompt_length: int
    rows: dict[int, dict[int, float]]  # by the position that predicts, and then by token

    @classmethod
    def of(cls, output, new_tokens):
        prompt, reply = output.prompt_token_ids, output.outputs[0]
        assert (reply.finish_reason, len(reply.token_ids)) == ("length", new_tokens)
        given = [*(output.prompt_logprobs or [None] * len(prompt))[1:], *reply.logprobs]
        assert len(given) == len(prompt) - 1 + new_tokens
        rows = {i: {t: v.logprob for t, v in row.items()} for i, row in enumerate(given) if row}
        assert all(math.isfinite(value) for row in rows.values() for value in row.values())
        return cls([*prompt, *reply.token_ids], len(prompt), rows)

    def by(self, model):
        """The same reply with that model's values."""
        with torch.no_grad():
            truth = model(torch.tensor([self.tokens])).logits[0].float().log_softmax(-1)
        rows = {
            i: dict(zip(row, truth[i, list(row)].tolist(), strict=True))
            for i, row in self.rows.items()
        }
        return Reply(self.tokens, self.prompt_length, rows)


@dataclass
class Errors:
    """One entry for each position of each reply."""

    means: torch.Tensor
    worst: torch.Tensor
    in_decode: torch.Tensor

    @classmethod
    def between(cls, replies, others):
        means, worst, in_decode = [], [], []
        for reply, other in zip(replies, others, strict=True):
            for position, row in reply.rows.items():
                errors = torch.tensor([v - other.rows[position][t] for t, v in row.items()]).abs()
                means.append(errors.mean())
                worst.append(errors.max())
                in_decode.append(position >= reply.prompt_length)
        found = cls(torch.stack(means), torch.stack(worst), torch.tensor(in_decode))
        assert found.worst.isfinite().all()
        return found

    @property
    def mean(self):
        """The mean error of prefill or of decode, whichever is larger."""
        phases = self.means[self.in_decode], self.means[~self.in_decode]
        return max(float(phase.mean()) for phase in phases if len(phase))


def ask(llm, prompts, new_tokens=16):
    outputs = generate(llm, prompts, max_tokens=new_tokens, logprobs=5, prompt_logprobs=5)
    return [Reply.of(output, new_tokens) for output in outputs]


def errors(replies, oracle):
    found = Errors.between(replies, [reply.by(oracle) for reply in replies])
    target = current_device().manifest.target
    print(f"error on {target}: {found.mean:.4f} on average, {found.worst.max():.4f} at worst")
    return found


def _at_stake_in_near_ties(replies, oracle, trials=24):
    """Where two experts nearly tie, rounding may choose the other. For each position, this is the
    most that the oracle itself moves when its routers' inputs get fp16's noise."""
    generator = torch.Generator().manual_seed(0)

    def add_noise(_, inputs):
        noise = torch.randn(inputs[0].shape, generator=generator) * 4 * torch.finfo(torch.half).eps
        return (inputs[0] * (1 + noise), *inputs[1:])

    exact = [reply.by(oracle) for reply in replies]
    routers = [m for name, m in oracle.named_modules() if name.rpartition(".")[2] in _ROUTERS]
    if not routers:
        return 0
    hooks = [router.register_forward_pre_hook(add_noise) for router in routers]
    try:
        return torch.stack([errors_of(exact, oracle).worst for _ in range(trials)]).amax(0)
    finally:
        for hook in hooks:
            hook.remove()


def errors_of(replies, model):
    return Errors.between(replies, [reply.by(model) for reply in replies])


def assert_close_in_fp16(replies, oracle):
    found = errors(replies, oracle)
    assert found.mean <= FP16_ERROR
    if found.worst.max() > FP16_WORST:
        beyond = found.worst - _at_stake_in_near_ties(replies, oracle)
        assert beyond.max() <= FP16_WORST, f"position {beyond.argmax()} of all is wrong"


def assert_close_in_bf16(replies, oracle):
    found, rounded = errors(replies, oracle), copy.deepcopy(oracle)
    for parameter in rounded.parameters():  # RoPE's frequencies stay, as from_pretrained has it
        parameter.data = parameter.data.bfloat16()
    own = errors([reply.by(rounded) for reply in replies], oracle)
    assert found.mean <= BF16_MEAN_RATIO * own.mean
    assert found.worst.max() <= BF16_WORST_RATIO * own.worst.max()


def assert_parity(llm, oracle, prompts, new_tokens=16):
    """Checks the top five log-probabilities and the chosen one, at every position."""
    in_bf16 = llm.model_config.dtype == torch.bfloat16
    check = assert_close_in_bf16 if in_bf16 else assert_close_in_fp16
    check(ask(llm, prompts, new_tokens), oracle)
