"""Adds each card's memory, power and temperature to the server's /metrics.

vLLM's statistics travel with the outputs of steps, so they stand still in an idle engine. These
gauges are asked of the workers when /metrics is read.
"""

import asyncio
import functools
import math
import time
from typing import Any

from prometheus_client import Gauge
from vllm.entrypoints.serve.instrumentator import metrics
from vllm.logger import init_logger

logger = init_logger(f"vllm.{__name__}")

METHOD = "card_readings"  # of the worker
_LABELS = ("engine", "rank", "card", "pci_address")
_OF_THE_CARD = {
    "memory_total_bytes": "The card's memory.",
    "memory_free_bytes": "The card's memory that no program holds, if the driver tells.",
    "memory_engine_bytes": "The card's memory that this engine's tensors and graphs hold.",
    "asleep": "1 while the engine has handed its memory back, and otherwise 0.",
}
_OF_A_SENSOR = {
    "power_watts": "The mean power since the previous reading.",
    "temperature_celsius": "The temperature.",
}
# An engine answers between steps. A reader waits this long for that, and then gets the last values.
# The engine is asked no more often either, since /metrics needs no API key.
_SECONDS = 1.0


@functools.cache
def _gauge(name: str) -> Gauge:
    labels = (*_LABELS, "sensor") if name in _OF_A_SENSOR else _LABELS
    text = (_OF_THE_CARD | _OF_A_SENSOR)[name]
    return Gauge(f"vllm_arc:card_{name}", text, labels, multiprocess_mode="mostrecent")


def record(reading: dict[str, Any]) -> None:
    """Sets the gauges from one worker's CardReadings."""
    for name in _OF_THE_CARD:
        if reading[name] is not None:
            _gauge(name).labels(*reading["labels"]).set(reading[name])
    for name in _OF_A_SENSOR:
        for sensor, value in reading[name].items():
            _gauge(name).labels(*reading["labels"], sensor).set(value)


class _ReadingTheCards:
    """An ASGI middleware that refreshes the gauges before /metrics is served."""

    def __init__(self, app: Any) -> None:
        self._app, self._asked = app, -math.inf
        self._reading: asyncio.Task[None] | None = None

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] == "http" and scope["path"].rstrip("/").endswith("/metrics"):
            is_due = time.monotonic() - self._asked > _SECONDS
            if self._reading is None or (self._reading.done() and is_due):
                self._asked = time.monotonic()
                self._reading = asyncio.create_task(self._read(scope["app"].state))
            await asyncio.wait([self._reading], timeout=_SECONDS)
        await self._app(scope, receive, send)

    async def _read(self, state: Any) -> None:
        if (client := getattr(state, "engine_client", None)) is None:
            return
        try:
            engines = await client.engine_core.call_utility_all_async("collective_rpc", METHOD)
        except Exception as error:  # vLLM raises a plain one for an engine that is stopping
            logger.debug("The cards could not be read: %r", error)
            return
        for readings in engines:
            for reading in readings:
                record(reading)


@functools.cache
def apply() -> None:
    original = metrics.attach_router

    def attach_router(app: Any) -> None:
        original(app)
        app.add_middleware(_ReadingTheCards)

    metrics.attach_router = attach_router
