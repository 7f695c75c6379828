"""Short forms of session ids. Time-ordered ids share their starts, so a short id is an end."""

from bisect import bisect_left
from collections.abc import Collection, Iterable
from itertools import pairwise, takewhile

_SHORTEST = 8
_LONGEST_WHOLE = 12


def matching(ids: Collection[str], wanted: str) -> list[str]:
    """The id itself, or else every id that starts or ends with `wanted`."""
    if wanted in ids:
        return [wanted]
    return [each for each in ids if wanted and (each.startswith(wanted) or each.endswith(wanted))]


def short_ids(shown: Iterable[str], among: Collection[str]) -> dict[str, str]:
    """For each id in `shown`, an end that `matching` resolves to that id alone."""
    backwards = sorted({each[::-1] for each in among})
    shared = dict.fromkeys(backwards, 0)
    for one, other in pairwise(backwards):
        if one[:_SHORTEST] == other[:_SHORTEST]:
            length = len(list(takewhile(bool, map(str.__eq__, one, other))))
            shared[one], shared[other] = max(shared[one], length), length
    forwards = sorted(set(among))

    def starts_another(text: str, whole: str) -> bool:
        first = bisect_left(forwards, text)
        return any(each != whole and each.startswith(text) for each in forwards[first : first + 2])

    def shorten(whole: str) -> str:
        for length in range(max(_SHORTEST, shared.get(whole[::-1], 0) + 1), len(whole)):
            end = whole[-length:]
            # A leading dash would be read as an option.
            if end[0].isalnum() and not starts_another(end, whole):
                return end
        return whole

    return {each: shorten(each) if len(each) > _LONGEST_WHOLE else each for each in shown}
