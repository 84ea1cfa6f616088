import json
import threading

import pytest

from vllm_arc import tuning
from vllm_arc.ops.choices import LIBRARY, Choice, Problem
from vllm_arc.tuning.store import Entry, Store

pytestmark = pytest.mark.usefixtures("cache")
FAMILY = "gemv_int4_f16_g128"
NARROW = Choice(f"{FAMILY}_1_narrow")


def entry(n=4096, choice=NARROW, form="full", op="linear", rows=1):
    problem = Problem(op, FAMILY, rows, (n, 4096))
    return Entry(problem=problem, choice=choice, form=form, default_us=12, chosen_us=10)


def stored(*entries):
    store = Store()
    for one in entries:
        store.add(one)
    return store.path


def test_entries_come_back_and_are_summarized(warnings):
    assert tuning.summary() == []
    entries = [entry(), entry(rows=64, choice=Choice(LIBRARY)), entry(512, None)]
    entries[2] = entries[2].model_copy(update={"chosen_us": 12})
    stored(*entries)
    assert list(Store().read().values()) == entries and not warnings
    assert tuning.summary() == [
        {"Op": "linear", "Problems": 3, "Changed": 2, "Mean speed-up": 1.129, "Best speed-up": 1.2}
    ]


def test_only_the_full_form_replaces_an_entry():
    stored(entry(form="short"), entry(choice=None, form="short"))
    assert list(Store().read().values()) == [entry(form="short")]
    stored(entry(choice=None))
    assert list(Store().read().values()) == [entry(choice=None)]


def test_writers_do_not_lose_each_others_entries():
    """Each opens the lock for itself, so threads contend for it as processes do."""
    work = [[entry(64 * (20 * writer + n + 1)) for n in range(20)] for writer in range(3)]
    threads = [threading.Thread(target=stored, args=entries) for entries in work]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(Store().read()) == 60


def edited(change):
    def edit(text):
        change(content := json.loads(text))
        return json.dumps(content)

    return edit


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[: len(text) // 2], "line 1"),
        (lambda text: "", "Expecting value"),
        (lambda text: "[]", "the content"),
        (lambda text: "[" * 100_000, "recursion"),
        (lambda text: text.replace("12.0", "NaN"), "entries.0.default_us"),
        (edited(lambda content: content.update(version=2)), "version"),
        (edited(lambda content: content["entries"][0].pop("choice")), "entries.0.choice"),
        (edited(lambda content: content["identity"].update(driver="1")), "another card, driver"),
    ],
)
def test_a_damaged_file_is_ignored_and_then_replaced(damage, cause, warnings):
    path = stored(entry())
    path.write_text(damage(path.read_text()))
    store = Store()
    assert store.read() == {}
    store.add(entry(64))
    (warning,) = warnings
    assert cause in warning and str(path) in warning and "vllm-arc tune" in warning
    assert list(Store().read().values()) == [entry(64)]


@pytest.mark.parametrize(
    "impossible",
    [
        entry(choice=Choice("no_such_kernel")),
        entry(choice=Choice("gemv_int4_bf16_g128_1")),
        entry(choice=Choice("gemv_int8_f16_g128_1")),
        entry(choice=Choice("positions")),
        entry(choice=NARROW._replace(splits=1000)),
        entry(choice=NARROW._replace(splits=-1)),
        entry(choice=Choice(LIBRARY), op="fused linear", rows=64),
        entry(op="decode"),
        entry(op="unknown"),
        entry().model_copy(update={"problem": Problem("linear", FAMILY, 1, (0,))}),
        entry().model_copy(update={"problem": Problem("linear", FAMILY, 1, (0, 0))}),
        entry().model_copy(update={"problem": Problem("linear", "nothing", 1, (64, 64))}),
    ],
)
def test_an_impossible_choice_is_ignored_and_the_others_stay(impossible, warnings):
    stored(entry(64), impossible)
    assert list(Store().read().values()) == [entry(64)]
    assert "1 of the tuned plans" in warnings[0]


def test_a_new_driver_makes_the_plans_stale(main_device, monkeypatch, warnings):
    stored(entry())
    with monkeypatch.context() as patch:
        patch.setattr(type(main_device), "driver", "newer")
        assert Store().read() == {}
        stored(entry(64))
    assert "another driver" in warnings[0]
    assert list(Store().read().values()) == [entry()]
