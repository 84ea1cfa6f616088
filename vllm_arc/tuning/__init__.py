"""Times the ops' possible plans on the user's card, and stores those that beat the planners'."""

from vllm_arc.tuning.store import Store
from vllm_arc.tuning.tables import Row, by_op


def summary() -> list[Row]:
    """Returns a table's rows on what is stored for the current device, one for each op."""
    return by_op(Store().read().values())
