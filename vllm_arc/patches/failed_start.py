"""Makes a refusal the last thing that a failed start prints, whichever process raised it.

vLLM prints a traceback in each process from the one that failed up to the user's, and the last says
only to look further up. Here the process that refuses leaves its message in a file, the others end
quietly, and the user's process prints the message in place of its traceback. Only the printing
changes: every exception is raised as before.
"""

import atexit
import contextlib
import functools
import hashlib
import logging
import multiprocessing
import sys
import tempfile
from pathlib import Path
from types import TracebackType

from vllm_arc.patches import refusals, stopping

logger = logging.getLogger(f"vllm.{__name__}")

# In the user's own program, an exception concerns us only if it came up through one of these.
STARTING_AN_ENGINE = (
    "EngineArgs.create_engine_config",
    "LLM.__init__",
    "LLMEngine.__init__",
    "AsyncLLM.__init__",
)
# The same for a worker's or an engine's process.
STARTING_A_CHILD = (
    "EngineCoreProc.__init__",
    "WorkerProc.__init__",
    "determine_available_memory",
    "initialize_from_config",
    "compile_or_warm_up_model",
)
CHILD_LOGGERS = ("vllm.v1.engine.core", "vllm.v1.executor.multiproc_executor")


def _file() -> Path:
    """Returns the path of the refusal. A process shares its random key with all that it spawns."""
    name = hashlib.sha256(multiprocessing.current_process().authkey).hexdigest()[:32]
    return Path(tempfile.gettempdir(), f"vllm-arc-refusal-{name}")


def _is_the_users_process() -> bool:
    return not multiprocessing.current_process().name.startswith(stopping.CHILD_PROCESSES)


def _wants_tracebacks() -> bool:
    return logger.isEnabledFor(logging.DEBUG)


def _left_by_a_child() -> str | None:
    try:
        return _file().read_text()
    except OSError:
        return None


def forget() -> None:
    """Removes the refusal of an earlier start, unless this process is a part of a start."""
    if _is_the_users_process():
        _file().unlink(missing_ok=True)


def is_explained(error: BaseException) -> bool:
    """Returns whether `error` is a child's refusal to start, or follows from another child's.

    The first refusal is logged, and left for the user's process.
    """
    if _is_the_users_process() or not refusals.passed_through(error, STARTING_A_CHILD):
        return False
    if _left_by_a_child() is None:
        if not (message := refusals.message_of(error)):
            return False
        try:
            with _file().open("x") as file:
                file.write(message)
        except FileExistsError:
            pass
        except OSError:
            return False
        else:
            logger.error("%s", message)
    return not _wants_tracebacks()


def _is_worth_logging(record: logging.LogRecord) -> bool:
    error = record.exc_info[1] if record.exc_info else None
    return not (error and is_explained(error))


def _last_words(error: BaseException) -> str | None:
    if isinstance(error, KeyboardInterrupt):
        return "The server was stopped before it was ready." if stopping.is_the_server() else None
    if stopping.is_the_server() or refusals.passed_through(error, STARTING_AN_ENGINE):
        message = refusals.message_of(error) or _left_by_a_child()
        return message and f"Error: {message.removeprefix('Error: ')}"
    return None


@functools.cache
def print_refusals_last() -> None:
    """Replaces the traceback of a start that ends the program with a refusal or with Ctrl-C."""
    original = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, stack: TracebackType | None) -> None:
        words = _last_words(error)
        if words and stopping.is_the_server():
            stopping.end_children()  # or their lines would follow ours
        if not words or _wants_tracebacks():
            original(kind, error, stack)
        if words:
            with contextlib.suppress(OSError):
                sys.stdout.flush()
            # torch.distributed replaces sys.stderr here, to put a rank before each line.
            print(f"\n{words}", file=sys.__stderr__, flush=True)
            if isinstance(error, KeyboardInterrupt):
                sys.exit(130)

    sys.excepthook = hook
    atexit.register(forget)
    for name in CHILD_LOGGERS:
        logging.getLogger(name).addFilter(_is_worth_logging)
