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


SHAPES = ["flat", "peaked", "few values", "few allowed"]


def shaped(shape, rows, vocabulary, dtype=torch.bfloat16):
    """Logits on the host, like those of random weights, of a model, with ties, or of a grammar."""
    logits = torch.randn(rows, vocabulary) * (0.01 if shape == "flat" else 3)
    if shape == "peaked":
        logits[:, torch.randperm(vocabulary)[:4]] += 14
    elif shape == "few values":
        logits = logits.round().clamp(max=6)
    elif shape == "few allowed":
        logits[:, torch.randperm(vocabulary)[3:]] = -torch.inf
    return logits.to(dtype)


def placed(settings):
    return type(settings)(*(place(x) if torch.is_tensor(x) else x for x in settings))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    "vocabulary", [17003, pytest.param(270000, marks=pytest.mark.slow_if_simulated)]
)
def test_long_rows_keep_the_least_that_holds_top_p(vocabulary, shape):
    """Several work-groups share each row. In float64, the reference has no error of its own."""
    logits = shaped(shape, 3, vocabulary, torch.float32)
    top_k, top_p = torch.tensor([vocabulary, 20, vocabulary]), torch.tensor([0.9, 0.8, 0.2])
    sampling.top_k_top_p(actual := place(logits), place(top_k, torch.int32), place(top_p))
    kept = actual.cpu().isfinite()
    least, most = (
        reference.top_k_top_p(logits.double(), top_k, top_p.double() + error).isfinite()
        for error in (-1e-6, 1e-6)
    )
    assert (least <= kept).all() and (kept <= most).all()
    assert torch.equal(actual.cpu()[kept], logits[kept])


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("vocabulary", "logits_dtype"),
    [
        (5, torch.float32),
        (2501, torch.float16),
        pytest.param(16384, torch.bfloat16, marks=pytest.mark.slow_if_simulated),
    ],
    ids=str,
)
def test_a_fused_draw_is_the_stages_one_by_one(vocabulary, logits_dtype, shape):
    rows, off = 8, vocabulary
    logits, requests = shaped(shape, rows, vocabulary, logits_dtype), torch.randperm(rows)
    noise = sampling.Noise(
        torch.tensor([0.7, 1, 0, 2, 1, 0.3, 1.5, 1]),
        torch.randint(-(2**62), 2**62, (rows,)),
        torch.randint(99999, (20,)),
        torch.randperm(20)[:rows],
    )
    penalties = sampling.Penalties(
        *torch.tensor([[1, 1.25, 2, 1], [0, 0, 0.5, 0], [1.5, 0, 1, 0]]).repeat(1, 2),
        torch.randint(-(2**31), 2**31, (rows, -(-vocabulary // 32)), dtype=torch.int32),
        torch.randint(-20, 3, (rows, vocabulary), dtype=torch.int32).clamp(min=0),
    )
    truncation = sampling.Truncation(
        torch.tensor([4, off, 3, off, 1, 700, off, off], dtype=torch.int32).clamp(max=off),
        torch.tensor([0.8, 0.9, 0.5, 0.02, 1, 0.6, 1, 1]),
        torch.tensor([0, 0, 0, 0.01, 0, 0.01, 0.3, 0]),
    )
    settings, nans = (noise, penalties, truncation), place([9] * rows, torch.int32)
    noise, penalties, truncation = map(placed, settings)
    given, slots = place(logits), place(requests)
    tokens = sampling.draw(given, slots, noise, penalties, truncation, nans=nans)
    assert tokens.tolist() == reference.draw(logits, requests, *settings).tolist()
    assert torch.equal(given.cpu(), logits) and not nans.any()

    staged = place(logits.float())
    stages = {"penalties": penalties, "temperatures": noise.temperatures, "truncation": truncation}
    for name, setting in stages.items():
        sampling.process_logits(staged, slots, out=staged, **{name: setting})
    assert torch.equal(sampling.process_logits(given, slots, **stages), staged)
    expected = reference.process_logits(logits, requests, settings[0].temperatures, *settings[1:])
    torch.testing.assert_close(staged.cpu(), expected)
    assert torch.equal(sampling.draw(staged, slots, noise, divide=False), tokens)


@pytest.mark.parametrize("top_k", [3, 17000])
def test_truncation_survives_rows_that_are_not_finite(top_k):
    logits, requests = torch.randn(4, 17000), place(torch.arange(4))
    logits[0, [5, 16999]], logits[1], logits[2, 77], logits[3] = (
        torch.nan,
        torch.nan,
        torch.inf,
        -torch.inf,
    )
    noise, nans = sampling.Noise(place([0.7] * 4), requests, requests), place([9] * 4, torch.int32)
    truncation = sampling.Truncation(
        place([top_k] * 4, torch.int32), place([0.9] * 4), place([0.1] * 4)
    )
    tokens = sampling.draw(place(logits), requests, noise, None, truncation, nans=nans)
    assert tokens.tolist() == [5, 0, 77, 0] and nans.tolist() == [2, 17000, 0, 0]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("vocabulary", "k", "logits_dtype"),
    [
        (7, 7, torch.float16),
        (1000, 0, torch.float32),
        (16392, 5, torch.bfloat16),
        (9001, 20, torch.float32),
        pytest.param(3000, 1024, torch.bfloat16, marks=pytest.mark.slow_if_simulated),
        pytest.param(270000, 20, torch.bfloat16, marks=pytest.mark.slow_if_simulated),
    ],
    ids=str,
)
def test_top_logprobs(vocabulary, k, logits_dtype, shape):
    logits, normalize = shaped(shape, 2, vocabulary, logits_dtype), vocabulary != 9001
    chosen = torch.tensor([int(logits[0].argmax()), vocabulary - 1])
    tokens, scores, ranks = sampling.top_logprobs(place(logits), place(chosen), k, normalize)
    expected = reference.top_logprobs(logits, chosen, k, normalize)
    assert torch.equal(tokens.cpu(), expected[0]) and torch.equal(ranks.cpu(), expected[2])
    exact = logits.double().log_softmax(1) if normalize else logits
    torch.testing.assert_close(scores.cpu(), exact.gather(1, expected[0]).float())


def test_logprobs_of_nans_and_of_tokens_outside_the_vocabulary():
    logits = torch.randn(3, 600)
    logits[0, 9] = torch.nan
    tokens, scores, _ = sampling.top_logprobs(place(logits), place([3, -1, 600]), 2)
    assert tokens[0, :2].tolist() == [3, 9] and scores[0].isnan().all()
    assert scores[1:, 0].tolist() == [-torch.inf] * 2 and scores[1:, 1:].isfinite().all()
    with pytest.raises(ValueError, match="k must be from 0 to 600"):
        sampling.top_logprobs(place(logits), place([0, 0, 0]), 601)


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
