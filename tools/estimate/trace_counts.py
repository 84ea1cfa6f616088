"""Counts the instructions of a trace: in all, and for one pass of its main loop."""

from dataclasses import dataclass
from typing import Any

from tools.estimate.rates import CARD, local_allocation
from tools.simulator.binary import Binary


@dataclass(frozen=True)
class Tally:
    """Counts of executed instructions, either in all threads or in one thread's mean loop pass."""

    instructions: float
    movs: float
    dpas: float
    serial_waits: float


def resident_groups(binary: Binary, threads: int) -> int:
    """Returns how many work-groups of `threads` sub-groups a core holds at once."""
    card = binary.card
    limits = [binary.threads_per_core // threads]
    if binary.local_bytes:
        local_size = int(CARD["local_size"].of(card, "optimistic"))
        limits.append(local_size // local_allocation(card, binary.local_bytes))
    if binary.uses_barrier:
        limits.append(int(CARD["groups_per_core"].of(card, "optimistic")))
    return min(limits)


def tallies(binary: Binary, counts: Any) -> tuple[Tally, Tally | None]:
    """Returns the counts of the whole trace, and of one pass of its main loop if it has one.

    The main loop is the innermost that holds most of the executed dpas or, in a kernel with no
    dpas, most of all instructions.
    """
    executions, waits = counts.executions, counts.serial_waits
    mnemonics = [instruction.mnemonic for instruction in binary.instructions]

    def tally(span: range, passes: int = 1) -> Tally:
        def executed(mnemonic: str) -> int:
            return sum(executions[i] for i in span if mnemonics[i].startswith(mnemonic))

        totals = executed(""), executed("mov"), executed("dpas"), sum(waits[i] for i in span)
        return Tally(*(total / passes for total in totals))

    # A loop reaches from the target of its backward branches to the last of them.
    ends = {}
    for index, instruction in enumerate(binary.instructions):
        for target in (instruction.jump, instruction.rejoin):
            if 0 <= target <= index and executions[target]:
                ends[target] = index + 1
    whole = tally(range(len(executions)))
    measure = "dpas" if whole.dpas else "instructions"
    for span in sorted((range(*loop) for loop in ends.items()), key=len):
        if 2 * getattr(tally(span), measure) > getattr(whole, measure):
            return whole, tally(span, passes=executions[span.start])
    return whole, None
