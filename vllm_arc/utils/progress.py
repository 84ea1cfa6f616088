"""Tells the user what a start is waiting for, where there are no steps for tqdm to count."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator
from typing import Any

from huggingface_hub.utils import are_progress_bars_disabled
from tqdm import tqdm

logger = logging.getLogger(f"vllm.{__name__}")

REMINDER_SECONDS = 15.0


@contextlib.contextmanager
def waiting(what: str) -> Iterator[None]:
    """Logs `what`, such as "Tracing the model", and repeats it with the time until it ends."""
    start, ended = time.monotonic(), threading.Event()

    def remind() -> None:
        while not ended.wait(REMINDER_SECONDS):
            logger.info("%s: %.0f s so far", what, time.monotonic() - start)

    logger.info("%s", what, stacklevel=3)
    reminder = threading.Thread(target=remind, daemon=True)
    reminder.start()
    try:
        yield
    finally:
        ended.set()
        reminder.join()


class DownloadBar(tqdm):
    """The `tqdm_class` of snapshot_download() that shows one bar, and only if a file is fetched.

    The hub makes three, for the files, the bytes received and the bytes written. Its own class
    shows them for a cached model too, and never in a container's log.
    """

    def __init__(self, *args: Any, desc: str = "", **kwargs: Any) -> None:
        hidden = not desc.startswith("Reconstructing") or are_progress_bars_disabled()
        # With any delay, a bar that was never updated prints nothing as it opens and closes.
        kwargs.update(
            desc="Downloading", disable=hidden, bar_format=None, delay=1e-3, mininterval=1
        )
        super().__init__(*args, **kwargs)

    def set_description(self, *args: Any, **kwargs: Any) -> None:
        """Closes the bar. The hub renames it when the download has ended, and leaves it open."""
        if self.total:
            self.delay = 0
        self.close()
