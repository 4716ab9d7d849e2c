"""Numbers and lists of ranks, as they read in a sentence."""

from collections.abc import Iterable, Mapping

MOST_RANGES, MOST_HOSTS = 8, 4
_UNITS = ((1e9, "GB"), (1e6, "MB"), (1e3, "kB"))


def duration(seconds: float) -> str:
    size = abs(seconds)
    if size >= 7200:
        return f"{seconds / 3600:.1f} h"
    if size >= 120:
        return f"{seconds / 60:.1f} min"
    if size >= 0.9995:
        return f"{seconds:.{1 if size >= 10 else 2}f} s"
    digits = 0 if size >= 0.09995 or size == 0 else 1 if size >= 0.001 else 2
    return f"{seconds * 1e3:.{digits}f} ms"


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def size(number: float) -> str:
    """Return bytes in decimal units."""
    scale, unit = next(each for each in _UNITS if abs(number) >= each[0] or each[1] == "kB")
    return f"{number / scale:,.{0 if abs(number) >= 100 * scale else 1}f} {unit}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(words: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(words[:-1]), words[-1])))


def ordinal(number: int) -> str:
    suffix = "th" if 10 < number % 100 < 14 else {1: "st", 2: "nd", 3: "rd"}.get(number % 10, "th")
    return f"{number:,}{suffix}"


def ranks(numbers: Iterable[int]) -> str:
    """Return "rank 3" or "ranks 0-7, 12", shortened when the list is long."""
    ordered = sorted({int(number) for number in numbers})
    if len(ordered) == 1:
        return f"rank {ordered[0]}"
    stride = ordered[1] - ordered[0] if len(ordered) > MOST_RANGES else 1
    if stride > 1 and ordered == list(range(ordered[0], ordered[-1] + 1, stride)):
        return f"ranks {ordered[0]}, {ordered[1]}, ..., {ordered[-1]}"
    ranges: list[list[int]] = []
    for number in ordered:
        if ranges and number == ranges[-1][1] + 1:
            ranges[-1][1] = number
        else:
            ranges.append([number, number])
    shown = ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in ranges[:MOST_RANGES])
    hidden = sum(b - a + 1 for a, b in ranges[MOST_RANGES:])
    return f"ranks {shown}" + (f" and {hidden:,} more" if hidden else "")


def hosts(names: Iterable[str]) -> str:
    distinct = sorted(set(names))
    more = [f"{len(distinct) - MOST_HOSTS:,} more"] if len(distinct) > MOST_HOSTS else []
    return listed(distinct[:MOST_HOSTS] + more or ["an unknown host"])


def speed_change(percent: float, *, slower: bool) -> str:
    """Return "12% slower than" or "12% faster than", or else "as fast as"."""
    change = f"{percent:.0f}% {'slower' if slower else 'faster'} than"
    return change if percent > 0.5 else "as fast as"


def slower_and_faster(added_s: Mapping[str, float], basis: str = "") -> list[str]:
    """Return a sentence for the parts that take longer, and one for those that take less."""
    sentences = []
    for label, sign in (("Slower", 1), ("Faster", -1)):
        parts = [f"{name} by {duration(abs(s))}" for name, s in added_s.items() if sign * s > 0]
        if parts:
            sentences.append(f"{label}{basis}: {', '.join(parts)}.")
    return sentences


def sentence(text: str) -> str:
    """Return the text with a capital first letter; `str.capitalize` would lower the rest."""
    return text[:1].upper() + text[1:]
