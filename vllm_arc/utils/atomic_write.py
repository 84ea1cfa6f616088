"""Writes files and directories that appear whole or not at all."""

import contextlib
import fcntl
import os
import shutil
import signal
from collections.abc import Iterator
from pathlib import Path


def write_whole(path: Path, text: str | bytes) -> None:
    """Writes a file so that a reader finds the old content or the new, and never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(f".{os.getpid()}")
    unfinished.write_bytes(text.encode() if isinstance(text, str) else text)
    unfinished.replace(path)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _refuse_existing(path: Path) -> None:
    if os.path.lexists(path):
        raise FileExistsError(f"{path} exists already. Name a new directory")


@contextlib.contextmanager
def whole_directory(path: Path) -> Iterator[Path]:
    """Yields an empty, hidden directory, which becomes `path` unless the block raises.

    Raises FileExistsError rather than replace anything. SIGTERM and SIGHUP act as Ctrl-C does. What
    a killed process leaves stays hidden, and the next call for the same `path` removes it.
    """
    _refuse_existing(path)
    if not os.access(path.parent, os.W_OK) or not path.parent.is_dir():
        raise OSError(f"{path.parent} is not a directory that you can write to")
    unfinished = path.with_name(f".{path.name}.vllm-arc-unfinished")
    unfinished.mkdir(exist_ok=True)
    with contextlib.ExitStack() as stack:
        lock = os.open(unfinished, os.O_RDONLY | os.O_NOFOLLOW)
        stack.callback(os.close, lock)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileExistsError(f"Another process is writing {path}") from None
        stack.callback(shutil.rmtree, unfinished, ignore_errors=True)
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.SIG_DFL:  # nohup has SIGHUP ignored
                signal.signal(number, signal.default_int_handler)
                stack.callback(signal.signal, number, signal.SIG_DFL)
        shutil.rmtree(content := unfinished / "content", ignore_errors=True)
        content.mkdir()
        yield content
        for written in (*content.rglob("*"), content):
            _sync(written)  # some file systems report a full disk only now
        _refuse_existing(path)
        content.rename(path)
        _sync(path.parent)
