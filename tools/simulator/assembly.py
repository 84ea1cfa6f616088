"""Reads ocloc's disassembly into the interpreter's instructions. A line has this form:

(W&~f1.0) cmp (16|M0) (lt)f0.1 null<1>:d r4.0<1;1,0>:d 7:w {I@2,$3.dst} // a comment
predicate     lanes   condition destination sources        scoreboard marks
"""

import functools
import operator
import re
import struct
from pathlib import Path
from typing import Any

from tools.simulator import native

_LABEL = re.compile(r"(L\d+):")
_LINE = re.compile(
    r"(?:\((?P<no_mask>W)?&?(?P<inverted>~)?(?P<predicate>f\d\.\d)?\))?\s*(?P<mnemonic>[\w.]+)\s*"
    r"(?:\((?P<lanes>\d+)\|M(?P<first_lane>\d+)\))?\s*"
    r"(?:\((?P<condition>eq|ne|lt|le|gt|ge)\)(?P<flag>f\d\.\d))?"
    r"(?P<operands>[^{/]*)(?:\{(?P<options>.*)\})?\s*(?://(?P<comment>.*))?"
)
_REGISTER = re.compile(
    r"(?P<negated>-)?(?P<absolute>\(abs\))?(?P<file>null|r|acc|f|cr)(?P<number>\d*)"
    r"(?:\.(?P<element>\d+))?(?:<(?P<region>[\d;,]+)>)?(?::(?P<type>[a-z]+))?"
)
_FILES = {"null": "null", "r": "general", "acc": "accumulator", "f": "flag", "cr": "control"}
# For each float type: its struct code, and the bits of its quiet NaN and of its sign.
_FLOATS = {"f": ("f", 0x7FC00000, 1 << 31), "hf": ("e", 0x7E00, 1 << 15)}
_LOGIC = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
_PIPES = {"F": 0, "I": 1, "M": 2, "A": 3, "": 4}  # see Pipe in program.hpp

# The assembler decodes a message's descriptor into the comment, as in load.ugm.d16u32.a64.
_MEMORY = re.compile(
    r"(?P<access>\w+)\.(?P<space>ugm|slm)\.d(?P<bits>\d+)(?P<widened>u32)?(?:x(?P<vector>\d+))?"
    r"(?P<order>[tv])?\.a(?P<address_bits>32|64)(?P<caching>(?:\.(?:uc|ca|cc|wb|wt|st|df))*)"
    r"(?:\.flat|\.(?P<payload>bti\[255\]))?"
    r"(?:\[A(?:(?P<offset>[+-]0x\w+)|\+\((?P<x>-?0x\w+),(?P<y>-?0x\w+)\))\])?"
)
_LENGTHS = re.compile(r"\s*wr:\d+h?\+(?P<carried>\d+), rd:(?P<returned>\d+); (?P<what>.*?)\s*")
_OWORDS = re.compile(r"oword aligned block read x(\d+)")
_GATEWAY = {"signal barrier": "barrier", "end of thread": "end"}


class UnknownSyntax(ValueError):
    pass


def _immediate(text: str) -> Any:
    value, _, type_ = text.partition(":")
    region = {}
    if type_ in ("v", "uv"):  # eight 4-bit integers
        nibbles = [int(value, 0) >> 4 * i & 15 for i in range(8)]
        data = struct.pack("8h", *(n - 16 * (type_ == "v" and n > 7) for n in nibbles))
        type_, region = "w", {"width": 8, "horizontal": 1}
    elif type_ not in _FLOATS or value.startswith("0x"):
        data = (int(value, 0) % 2**64).to_bytes(8, "little")
    elif nan := re.fullmatch(r"(-?)qnan\((\w+)\)", value):
        _, quiet, sign = _FLOATS[type_]
        data = (sign * bool(nan[1]) | quiet | int(nan[2], 0)).to_bytes(4, "little")
    else:  # the assembler prints a decimal only if that reads back exactly
        data = struct.pack(_FLOATS[type_][0], float(value))
    return native.Operand(
        file=native.File.immediate,
        type=native.Type[type_],
        immediate=list(data.ljust(16, b"\0")),
        **region,
    )


def _region(text: str | None) -> dict[str, int]:
    """Parses an operand's region into its vertical stride, width and horizontal stride.

    Destinations and third sources give only <horizontal>. The first two of three sources give
    <vertical;horizontal>, from which the width follows.
    """
    match [int(number) for number in re.findall(r"\d+", text or "0")]:
        case [stride] | [stride, 0]:
            return {"vertical": stride}
        case [vertical, horizontal]:
            width = vertical // horizontal or 32
        case [vertical, width, horizontal]:
            pass
    return {"vertical": vertical, "width": width, "horizontal": horizontal}


@functools.cache
def _operand(text: str) -> Any:
    if not (found := _REGISTER.fullmatch(text)):
        return _immediate(text)
    return native.Operand(
        file=native.File[_FILES[found["file"]]],
        type=native.Type[found["type"] or "ud"],
        number=int(found["number"] or 0),
        element=int(found["element"] or 0),
        negated=bool(found["negated"]),
        absolute=bool(found["absolute"]),
        **_region(found["region"]),
    )


@functools.cache
def _message(comment: str, descriptor: str) -> Any:
    """Parses the message of a send instruction from the comment that ocloc puts beside it."""
    if not (lengths := _LENGTHS.fullmatch(comment)):
        raise UnknownSyntax
    what, registers = lengths["what"], int(lengths["carried"]) + int(lengths["returned"])
    if what in _GATEWAY:
        return native.Message(access=native.Access[_GATEWAY[what]])
    if what.startswith("fence"):
        return native.Message(access=native.Access.fence)
    # Alchemist loads its payload with an older message, from the stateless surface 253.
    if (owords := _OWORDS.fullmatch(what)) and descriptor.endswith("FD"):
        block = {"vector": 4 * int(owords[1]), "transposed": True, "address_element": 2}
        return native.Message(
            access=native.Access.load, space=native.Space.payload, data_registers=registers, **block
        )
    if not (found := _MEMORY.fullmatch(what)):
        raise UnknownSyntax
    space = "local" if found["space"] == "slm" else "payload" if found["payload"] else "global"
    if (space == "global") != (found["address_bits"] == "64"):
        raise UnknownSyntax
    size = int(found["bits"]) // 8
    return native.Message(
        access=native.Access[found["access"].replace("block2d", "2d")],
        space=native.Space[space],
        element_bytes=size,
        slot_bytes=4 if found["widened"] else size,
        vector=int(found["vector"] or 1),
        transposed=found["order"] == "t",
        vnni=found["order"] == "v",
        skips_l1=found["caching"].startswith(".uc"),  # the controls are L1's and then L2's
        offset=int(found["offset"] or found["x"] or "0", 0),
        row_offset=int(found["y"] or "0", 0),
        data_registers=registers,
    )


@functools.cache
def _marks(options: str, mnemonic: str, operands: str) -> Any:
    """Parses an instruction's software scoreboard (SWSB) annotations.

    `operands` lists the tokens of a sync.allrd or sync.allwr, where null means all of them.
    """
    marks = native.Marks()
    for option in filter(None, options.split(",")):
        if distance := re.fullmatch(r"([FIMA]?)@(\d)", option):
            marks.pipe, marks.distance = _PIPES[distance[1]], int(distance[2])
        elif token := re.fullmatch(r"\$(\d+)\.dst", option):
            marks.await_results = 1 << int(token[1])
        elif token := re.fullmatch(r"\$(\d+)\.src", option):
            marks.await_sources = 1 << int(token[1])
        elif option.startswith("$"):
            marks.token = int(option[1:])
        elif option not in ("Compacted", "AccWrEn", "Atomic", "EOT"):
            raise UnknownSyntax
    listed = sum(1 << int(token) for token in re.findall(r"\$(\d+)", operands)) or 2**32 - 1
    if mnemonic == "sync.allwr":
        marks.await_results |= listed
    elif mnemonic == "sync.allrd":
        marks.await_sources |= listed
    return marks


def _flag(name: str) -> int:
    return 2 * int(name[1]) + int(name[3])


def _instruction(text: str, line: int, labels: dict[str, int]) -> Any:
    if not (found := _LINE.fullmatch(text)):
        raise UnknownSyntax
    mnemonic, operands, options = found["mnemonic"], found["operands"].split(), found["options"]
    family, _, function = mnemonic.partition(".")
    fields: dict[str, Any] = {
        "line": line,
        "lanes": int(found["lanes"] or 1),
        "first_lane": int(found["first_lane"] or 0),
        "no_mask": bool(found["no_mask"]),
        "writes_accumulator": "AccWrEn" in (options or ""),
        "chained": "Atomic" in (options or ""),
        "marks": _marks(options or "", mnemonic, found["operands"] if family == "sync" else ""),
    }
    if found["predicate"]:
        fields |= {"predicate": _flag(found["predicate"]), "inverted": bool(found["inverted"])}
    if found["condition"]:
        condition = native.Condition[found["condition"]]
        fields |= {"condition": condition, "condition_flag": _flag(found["flag"])}

    if family in ("jmpi", "goto", "join"):
        fields |= dict(zip(("jump", "rejoin"), map(labels.__getitem__, operands), strict=False))
        operands = []
    elif family == "sync":
        operands = []
    elif family == "send":
        mnemonic, fields["message"] = family, _message(found["comment"] or "", operands[-1])
        operands = [operand.partition(":")[0] for operand in operands[:3]]
    elif mnemonic.startswith("dpasw.8x"):
        mnemonic, fields["function"], fields["wide"] = "dpas", int(function[2:]), True
    elif family == "bfn" or mnemonic.startswith("dpas.8x"):
        mnemonic, fields["function"] = family, int(function.removeprefix("8x"), 0)
    elif mnemonic in _LOGIC and "~" in found["operands"]:
        # The same operation as a bfn, whose truth table takes in the inverted sources.
        a, b = (0xAA ^ -("~" in operands[1]), 0xCC ^ -("~" in operands[2]))
        mnemonic, fields["function"] = "bfn", _LOGIC[mnemonic](a, b) & 0xFF
        operands = [operand.removeprefix("~") for operand in (*operands, operands[2])]
    if operands:
        destination, *sources = map(_operand, operands)
        fields |= {"destination": destination, "sources": sources}
    return native.Instruction(mnemonic=mnemonic, **fields)


def parse(listing: Path, kernel: str) -> list[Any]:
    labels: dict[str, int] = {}
    lines: list[tuple[str, int]] = []
    for number, text in enumerate(listing.read_text().splitlines(), 1):
        if label := _LABEL.match(text):
            labels[label[1]] = len(lines)
        elif text.strip() not in ("", "illegal"):  # the compiler pads with illegal instructions
            lines.append((text.strip(), number))
    instructions = []
    for text, number in lines:
        try:
            instructions.append(_instruction(text, number, labels))
        except (KeyError, ValueError):
            unknown = " ".join(text.split())
            where = f"{kernel}, line {number} of {listing}"
            raise native.Fault(f"{where}: unknown instruction {unknown}") from None
    return instructions
