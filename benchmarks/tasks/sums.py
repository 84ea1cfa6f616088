"""The problems of sums.yaml."""

import random
from itertools import product

from datasets import Dataset, DatasetDict


def load(**_: object) -> DatasetDict:
    problems = [{"a": a, "b": b} for a, b in product(range(1, 21), repeat=2)]
    random.Random(0).shuffle(problems)
    splits = {"test": problems[:200], "train": problems[200:]}
    return DatasetDict({name: Dataset.from_list(rows) for name, rows in splits.items()})
