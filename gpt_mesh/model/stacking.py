"""Finding the layers that repeat, so that they can run in a loop."""

from collections.abc import Hashable, Iterator, Sequence

from gpt_mesh import ops
from gpt_mesh.config.layout import repeats_of
from gpt_mesh.errors import InputError

_LONGEST_PERIOD = 16


def spans(kinds: Sequence[Hashable], options: ops.GraphOptions) -> list[list[range]]:
    """The `periods` that a graph is built from. Stages need all layers in one."""
    if options.stages == 1:
        return list(periods(kinds if options.scan_layers else range(len(kinds))))
    count = repeats_of(kinds)
    if count % options.stages:  # The config has checked all that can differ but this.
        sizes = ", ".join(str(size) for size in range(1, count + 1) if count % size == 0)
        raise InputError(
            f"freeze: all {options.stages} stages run one program, so they must freeze the same of their layers. "
            f'Change freeze, or the size of the axis of "layers". Sizes that would work: {sizes}.'
        )
    length = len(kinds) // count
    return [[range(place, len(kinds), length) for place in range(length)]]


def periods(kinds: Sequence[Hashable]) -> Iterator[list[range]]:
    """Splits the layers into spans that repeat a period. Yields, for each layer of a period, all of its repeats."""
    start = 0
    while start < len(kinds):
        options = [(length, _repeats(kinds, start, length)) for length in range(1, _LONGEST_PERIOD + 1)]
        # The period that leaves the most layers unbuilt, and of those the shortest.
        length, count = max(options, key=lambda option: option[0] * (option[1] - 1))
        yield [range(start + place, start + length * count, length) for place in range(length)]
        start += length * count


def _repeats(kinds: Sequence[Hashable], start: int, length: int) -> int:
    period, count = kinds[start : start + length], 1
    while kinds[start + count * length : start + (count + 1) * length] == period:
        count += 1
    return count
