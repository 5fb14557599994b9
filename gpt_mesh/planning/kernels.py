"""The kernels of a program that XLA has compiled for a GPU, and the bytes that each reads and writes."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

# Instructions that start no kernel.
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "add-dependency"}
_PARTIAL_READS = {"slice", "dynamic-slice", "gather"}
_UPDATE = "dynamic-update-slice"
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%([\w.-]+) = (.+?) ([a-z][\w-]*)\((.*?)\)(, .*)?")


@dataclass(frozen=True)
class Kernel:
    name: str
    kind: str  # matmul, attention or other
    bytes: int  # Over all of its launches in a step.


@dataclass(frozen=True)
class _Instruction:
    shape: str
    opcode: str
    arguments: str
    attributes: str

    @property
    def operands(self) -> list[str]:
        return re.findall(r"%([\w.-]+)", self.arguments)

    def called(self, role: str) -> str:
        return re.findall(rf"\b{role}=%([\w.-]+)", self.attributes)[0]


Computation = dict[str, _Instruction]


def kernels_of(hlo: str) -> list[Kernel]:
    """From the text of an optimized module. A loop of unknown length counts once."""
    return list(_launched(_parsed(hlo), "ENTRY ", 1))


def overlapped_share(hlo: str) -> float:
    """Of the bytes that collectives carry, the share with a matmul between their start and their end."""
    carried = list(_collectives(_parsed(hlo), "ENTRY ", 1))
    return sum(size for size, overlaps in carried if overlaps) / max(1, sum(size for size, _ in carried))


def _parsed(hlo: str) -> dict[str, Computation]:
    computations: dict[str, Computation] = {}
    current: Computation = {}
    for line in hlo.splitlines():
        if header := re.match(r"(ENTRY )?%([\w.-]+) .*\{$", line):
            current = computations[header[1] or header[2]] = {}
        elif found := _INSTRUCTION.fullmatch(line):
            current[found[1]] = _Instruction(found[2], found[3], found[4], found[5] or "")
    return computations


def _inner(instruction: _Instruction) -> tuple[str, int] | None:
    """The computation that a loop or a call runs, and how often."""
    if instruction.opcode == "while":
        trips = re.findall(r'"known_trip_count":\{"n":"(\d+)"', instruction.attributes) or [1]
        return instruction.called("body"), int(trips[0])
    return (instruction.called("to_apply"), 1) if instruction.opcode == "call" else None


def _collectives(computations: dict[str, Computation], name: str, times: int) -> Iterator[tuple[int, bool]]:
    """The bytes of each, and whether it overlaps a matmul. Instructions stand in the order of the schedule."""
    computation, matmuls, started = computations[name], 0, {}
    for label, instruction in computation.items():
        if inner := _inner(instruction):
            yield from _collectives(computations, inner[0], times * inner[1])
        elif _kind(instruction) != "other":
            matmuls += 1
        elif instruction.opcode.endswith("-start") and instruction.opcode != "copy-start":
            given = sum(sum(_sizes(computation[operand].shape)) for operand in instruction.operands)
            started[label] = matmuls, given
        elif instruction.opcode.endswith("-done") and instruction.operands[0] in started:
            before, given = started[instruction.operands[0]]
            yield times * max(given, sum(_sizes(instruction.shape))), matmuls > before


def _launched(computations: dict[str, Computation], name: str, times: int) -> Iterator[Kernel]:
    computation = computations[name]
    for label, instruction in computation.items():
        if inner := _inner(instruction):
            yield from _launched(computations, inner[0], times * inner[1])
        elif _is_kernel(instruction):
            reads = [sum(_sizes(computation[operand].shape)) for operand in instruction.operands]
            writes = _sizes(instruction.shape)
            if instruction.opcode == "fusion":
                fusion = computations[instruction.called("calls")]
                reads, writes = _narrowed(reads, fusion), [sum(writes) - _left_in_place(fusion)]
            elif instruction.opcode == "custom-call" and re.search(r"[su]8\[\d+\]\S*\)$", instruction.shape):
                writes.pop()  # A library's workspace, which it may or may not touch.
            yield Kernel(label, _kind(instruction), times * (sum(reads) + sum(writes)))


def _is_kernel(instruction: _Instruction) -> bool:
    is_free = instruction.opcode in _FREE or instruction.opcode.endswith("-done")
    return not is_free and 'custom_call_target="AllocateBuffer"' not in instruction.attributes


def _narrowed(reads: list[int], fusion: Computation) -> list[int]:
    """An operand of which a fusion only takes slices counts as those, and one that it updates in place as nothing."""
    for name, parameter in fusion.items():
        if parameter.opcode == "parameter":
            uses = list(_uses(name, fusion))
            if uses and all(
                user.opcode in (*_PARTIAL_READS, _UPDATE) and is_first for user, is_first in uses
            ):
                index, slices = int(parameter.arguments), [user for user, _ in uses if user.opcode != _UPDATE]
                reads[index] = min(reads[index], sum(sum(_sizes(user.shape)) for user in slices))
    return reads


def _left_in_place(fusion: Computation) -> int:
    """The bytes of a fusion's output that lie outside the slices that it updates in an operand."""
    return sum(
        sum(_sizes(user.shape)) - sum(_sizes(fusion[user.operands[1]].shape))
        for name, parameter in fusion.items()
        if parameter.opcode == "parameter"
        for user, is_first in _uses(name, fusion)
        if user.opcode == _UPDATE and is_first
    )


def _uses(name: str, fusion: Computation) -> Iterator[tuple[_Instruction, bool]]:
    """The instructions that take a value, through any bitcasts, each with whether it is their first operand."""
    for label, user in fusion.items():
        if name in user.operands:
            yield from (
                _uses(label, fusion) if user.opcode == "bitcast" else [(user, user.operands[0] == name)]
            )


def _kind(instruction: _Instruction) -> str:
    if "__cudnn$fmha" in instruction.attributes:
        return "attention"
    return "matmul" if re.search(r'"__cublas|"__triton\w*gemm', instruction.attributes) else "other"


def _sizes(shape: str) -> list[int]:
    """The bytes of each array in a shape such as `(bf16[8,4]{1,0}, pred[])`."""
    return [
        max(1, int(bits or 8) // 8) * math.prod(int(size) for size in sizes.split(",") if size)
        for bits, sizes in re.findall(r"\b[a-z]+(\d*)\[([\d,]*)\]", shape)
    ]
