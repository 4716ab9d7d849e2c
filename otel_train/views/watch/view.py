"""Lays a status out: to fit a screen, at full length, or as plain text."""

from itertools import chain, zip_longest
from typing import NamedTuple

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from otel_train.diagnose import findings
from otel_train.diagnose.failures import progress, stacks
from otel_train.views.terminal import GREEN, RED, STYLES, YELLOW, printable
from otel_train.views.watch.status import HUNG, Status

FEWEST_RANKS, MOST_NOTES, LONGEST_HOST = 3, 3, 24
_STATES = dict.fromkeys((HUNG, progress.FAILED, progress.SILENT), RED)
_STATES |= dict.fromkeys((progress.RUNNING, progress.FINISHED), GREEN)
_MORE = "(otel-train report has the rest.)"

Lines = list[Text]


class _Said(NamedTuple):
    headline: Lines
    details: list[Lines]
    stack: Lines
    minor: bool


def plain(status: Status) -> str:
    """Return the view as plain text, with each sentence on one line, where grep finds it."""
    return "\n".join(line.plain.rstrip() for line in _whole(status, None))


def page(status: Status, console: Console) -> Text:
    return _joined(_whole(status, console), console)


def screen(status: Status, console: Console) -> Text:
    """Return the view cut to the screen. Notes go first, then ranks, details and figures."""
    header, figures, ranks = _header(status), _figures(status, console), _ranks(status)
    beside = sum(len(part) + 1 for part in (figures, ranks[: 1 + FEWEST_RANKS]) if part)
    lines = _fitted(_verdict(status, console), console.height - len(header) - 1 - beside)
    whole = _spaced(header, lines, figures, ranks, _notes(status, console))
    return _joined(whole[: console.height], console)


def _whole(status: Status, console: Console | None) -> Lines:
    said = _flat(_verdict(status, console))
    figures, notes = _figures(status, console), _notes(status, console)
    return _spaced(_header(status), said, figures, _ranks(status), notes)


def _spaced(*parts: Lines) -> Lines:
    return [line for part in parts if part for line in (Text(), *part)][1:]


def _joined(lines: Lines, console: Console) -> Text:
    for line in lines:
        # Rich's own ellipsis is not ASCII.
        if line.cell_len > console.width:
            line.truncate(max(0, console.width - 3), overflow="crop")
            line.append("...")
    return Text("\n", no_wrap=True, overflow="crop").join(lines)


def _text(text: str, style: str = "") -> Text:
    """Make a text safe for the terminal. Every text of the view passes through here."""
    return Text().append(printable(text), style)


def _wrapped(text: str, style: str, console: Console | None, label: str = "") -> Lines:
    """Wrap a text, and indent the lines after the first by the length of `label`."""
    whole = _text(text, style)
    lines = whole.wrap(console, max(console.width - len(label), 10)) if console else [whole]
    starts = [label, *[" " * len(label)] * len(lines)]
    for line in lines:
        line.rstrip()
    return [_text(start, "bold") + line for start, line in zip(starts, lines, strict=False)]


def _header(status: Status) -> Lines:
    line = _text(status.state.upper(), _STATES.get(status.state, YELLOW))
    if status.step:
        line += _text("  ") + _text(status.step, YELLOW if status.overdue else "bold")
        line += _text(" (overdue)" if status.overdue else "", YELLOW)
    line += _text(f"  verdict {status.judged}" if status.judged else "", "dim")
    return [line, _text(status.title)]


def _verdict(status: Status, console: Console | None) -> list[_Said]:
    said = []
    for each in status.statements:
        details = [_wrapped(text, "", console, "  ") for text in each.details]
        frames = stacks.innermost(each.stack).splitlines()
        stack = [line for text in frames for line in _wrapped(text, "dim", console, "  ")]
        headline = _wrapped(each.headline, STYLES.get(each.status, YELLOW), console)
        said.append(_Said(headline, details, stack, each.status == findings.STALL))
    return said


def _flat(said: list[_Said]) -> Lines:
    return [line for each in said for line in chain(each.headline, *each.details, each.stack)]


def _fitted(said: list[_Said], room: int) -> Lines:
    """Cut the verdict to `room` lines. Single stalls go first, then stacks, then details."""
    if not said or len(_flat(said)) <= room:
        return _flat(said)
    while said[1:] and said[-1].minor and len(_flat(said)) >= room:
        said = said[:-1]
    kept = [each._replace(details=[], stack=[]) for each in said]
    spare = room - 1 - len(_flat(kept))
    for details in zip_longest(*(each.details for each in said), fillvalue=Lines()):
        for each, detail in zip(kept, details, strict=True):
            if len(detail) <= spare:
                each.details.append(detail)
                spare -= len(detail)
    if spare > 1:
        # A stack ends at the line that matters.
        kept[0].stack.extend(said[0].stack[-spare:])
    return [*_flat(kept)[: max(room - 1, len(said[0].headline))], _text(_MORE, "dim")]


def _figures(status: Status, console: Console | None) -> Lines:
    width = max(map(len, status.figures), default=0) + 2
    return [
        line
        for label, text in status.figures.items()
        for line in _wrapped(text, "", console, label.ljust(width))
    ]


def _ranks(status: Status) -> Lines:
    if not status.ranks:
        return []
    some = f", slowest of {status.world_size:,}" if len(status.ranks) < status.world_size else ""
    rows = [("rank", "host", "own work", f"doing{some}", "bold")]
    for each in status.ranks:
        host = printable(each.host)
        # Hosts' names differ at their ends.
        host = host if len(host) <= LONGEST_HOST else f"...{host[3 - LONGEST_HOST :]}"
        rows.append((str(each.rank), host, each.work, each.doing, RED if each.blamed else ""))
    ranks, hosts, works = (max(cell_len(row[at]) for row in rows) for at in range(3))
    return [
        _text(f"{rank:>{ranks}}  {set_cell_size(host, hosts)}  {work:>{works}}  {doing}", style)
        for rank, host, work, doing, style in rows
    ]


def _notes(status: Status, console: Console | None) -> Lines:
    notes = [f"Note: {note}" for note in status.notes[-MOST_NOTES:]]
    if more := len(status.notes) - len(notes):
        notes.append(f"({more:,} more notes.)")
    return [line for note in notes for line in _wrapped(note, "dim", console)]
