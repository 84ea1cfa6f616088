import pytest
import torch

from tests.support.memory import place, random
from vllm_arc.ops import reference, sampling
from vllm_arc.worker.triton_overrides import gumbel, logit_bias, penalties

pytestmark = pytest.mark.usefixtures("gpu_sized_groups")


def draw(logits, temperature, seeds=None, position=0):
    rows = len(logits)
    return sampling.sample(
        logits,
        place(torch.arange(rows)),
        place([temperature] * rows, torch.float32),
        place(torch.arange(rows) if seeds is None else seeds),
        place([position] * rows),
    )


@pytest.mark.parametrize("logits_dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("vocabulary", [3, 1000, 49152])
def test_greedy_takes_the_first_maximum(vocabulary, logits_dtype):
    logits = random(4, vocabulary + 5, dtype=logits_dtype)[:, :vocabulary]
    logits[1] = -logits[1].abs() - 1
    logits[2, [1, vocabulary - 1]] = 9
    logits[3] = -torch.inf
    assert draw(logits, 0.0).tolist() == logits.cpu().argmax(-1).tolist()


def test_nan_logits_give_a_token_in_range():
    logits = place(torch.full((2, 5000), torch.nan))
    assert draw(logits, 0.0).tolist() == draw(logits, 1.0).tolist() == [0, 0]


def test_draws_follow_the_distribution():
    logits, count = torch.tensor([2.0, 1.0, 0.0, -torch.inf, -1.0, 0.5]), 20000
    seen = draw(place(logits.repeat(count, 1)), 0.8).cpu().bincount(minlength=6)
    expected = (logits / 0.8).softmax(0) * count
    assert seen[3] == 0
    # Chi-squared with 4 degrees of freedom exceeds 23.5 once in ten thousand.
    assert ((seen - expected) ** 2 / expected).nansum() < 23.5


def test_a_draw_does_not_depend_on_the_batch():
    logits, seeds = random(50, 9000, dtype=torch.float32), torch.arange(50) * -(2**40)
    together = draw(logits, 1.0, seeds, position=7)
    assert draw(logits[9:10], 1.0, seeds[9:10], position=7) == together[9]
    assert not torch.equal(draw(logits, 1.0, seeds, position=8), together)


@pytest.mark.parametrize("with_k", [False, True])
@pytest.mark.parametrize("with_p", [False, True])
@pytest.mark.parametrize("ties", [False, True])
def test_top_k_top_p(with_k, with_p, ties):
    logits = random(6, 3001, dtype=torch.bfloat16 if ties else torch.float32, scale=3.0).float()
    logits[4, 10:] = -torch.inf
    top_k = place([1, 5, 50, 3001, 20, 700], torch.int32) if with_k else None
    top_p = place([0.9, 1.0, 0.5, 0.8, 0.7, 1e-9], torch.float32) if with_p else None
    expected = reference.top_k_top_p(logits, top_k, top_p)
    actual = place(logits)
    sampling.top_k_top_p(actual, top_k, top_p)
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("width", [5, 4096, 9003])
def test_nans_are_counted(width, dtype):
    logits = place(torch.randn(3, width), dtype)
    logits[0, 1], logits[1, 0], logits[1, -1], logits[2] = (
        -torch.inf,
        torch.nan,
        torch.nan,
        torch.nan,
    )
    assert sampling.count_nans(logits).tolist() == [0, 2, width]
    assert sampling.count_nans(logits[:, :-1]).tolist() == [0, 1, width - 1]
    logits[:] = -torch.inf
    logits[1, -1], logits[2, 0] = -9, torch.nan
    assert sampling.count_nans(logits, if_all_masked=7).tolist() == [7, 0, 1]


EXTREMES = [1e-300, 1e-45, 1e-38, 1e-9, 0.5, 1.3, 1e9, 3e38, 1e300]


@pytest.mark.parametrize("seed", range(3))
def test_no_penalty_or_bias_changes_which_tokens_are_masked(seed):
    torch.manual_seed(seed)
    rows, vocabulary = len(EXTREMES), 64
    masked = torch.rand(rows, vocabulary) < 0.5
    values = (30 * torch.randn(rows, vocabulary)).round().masked_fill(masked, -torch.inf)
    logits, requests = place(values), place(torch.arange(rows))
    zeros, every = place([0] * rows, torch.int32), place([vocabulary] * rows, torch.int32)
    tokens = place(torch.arange(vocabulary).repeat(rows, 1), torch.int32)
    choices = torch.tensor([torch.inf, 3e38, -3e38, 100, 0])
    biases = place(choices[torch.randint(len(choices), (rows, vocabulary))])
    logit_bias.apply_logit_bias(
        *(logits, requests, requests, zeros, tokens, every, tokens, biases),
        *(zeros, zeros, zeros, tokens),
    )
    repetition, twos = place(torch.tensor(EXTREMES).float()), place([2.0] * rows)
    in_prompt = place(torch.full((rows, 2), -1), torch.int32)
    penalties.apply_penalties(
        logits, requests, zeros, zeros, repetition, twos, twos, in_prompt, tokens
    )
    gumbel.apply_temperature(logits, requests, place([0.01] * rows))
    assert (
        torch.equal(logits.cpu() == -torch.inf, masked) and logits.cpu()[~masked].isfinite().all()
    )
    assert not masked[range(rows), draw(logits, 1.0).cpu()].any()
