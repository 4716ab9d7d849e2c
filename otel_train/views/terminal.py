"""The report in a terminal: the verdict, then the tables."""

from functools import partial

from rich import box
from rich.console import Console, JustifyMethod
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from otel_train.base.phases import PHASES, STEP_PHASES
from otel_train.diagnose import findings
from otel_train.diagnose.failures import stacks
from otel_train.views import verdict
from otel_train.views.comparing.baseline import Comparison
from otel_train.views.figures.costs import StepCosts
from otel_train.views.grids import module_tables, profile_tables, tables
from otel_train.views.profiles.report import Profiles
from otel_train.views.summary import RunReport

MOST_ROWS, MOST_MODULES = 16, 8
_SHORT_HEADERS = {name: PHASES[name].label for name in STEP_PHASES}
RED, YELLOW, GREEN = "bold red", "bold yellow", "bold green"
STYLES = dict.fromkeys(
    (findings.HANG, findings.FAILURE, findings.STRAGGLER, findings.REGRESSION), RED
)
STYLES |= {findings.HEALTHY: GREEN, findings.STALL: ""}
"""The style of a headline, by its status. Any other is yellow."""


def show(summary: RunReport, comparison: Comparison | None) -> None:
    console = _console()
    say = partial(_say, console)
    _say_all(console, verdict.statements(summary, comparison))
    if summary.costs.largest:
        _print_costs(console, summary.costs, has_profile=bool(summary.profiles))
    console.print()
    say(verdict.title(summary), "bold")
    for line in tables.overview_lines(summary.overview):
        say(line)
    if summary.table.rows:
        _print_grid(console, tables.phases_by_rank(summary, MOST_ROWS))
    for line in tables.pause_lines(summary):
        say(line)
    modules = module_tables.modules(summary.costs, MOST_MODULES)
    for grid in filter(None, (modules, tables.own_spans(summary), tables.code(summary))):
        console.print()
        _print_grid(console, grid)
    if summary.goodput and summary.has_telling_goodput:
        console.print()
        say(tables.goodput_line(summary.goodput), "bold")
        _print_grid(console, tables.goodput_parts(summary.goodput))
    if comparison:
        console.print()
        say(f"Against run {comparison.run_id}. {comparison.verdict}", "bold")
        for number, grid in enumerate(tables.changes(summary, comparison)):
            console.line(min(number, 1))
            _print_grid(console, grid)
        say(tables.sameness(comparison))
    if summary.profiles:
        _print_profiles(console, summary.profiles)
    if (coverage := summary.diagnosis.coverage()) or summary.run.notes:
        console.print()
    if coverage:
        say(coverage, "dim")
    for note in verdict.shortened_notes(summary.run.notes):
        say(f"Note: {note}", "dim")


def show_grid(grid: tables.Grid) -> None:
    _print_grid(_console(), grid)


def printable(text: str) -> str:
    """Spell out control characters, so that a name from a span cannot drive the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _say(console: Console, text: str, style: str = "", indent: int = 0) -> None:
    if console.is_terminal:
        console.print(Padding(Text(printable(text), style), (0, 0, 0, indent), expand=False))
    else:
        console.print(Text(" " * indent + printable(text)), soft_wrap=True)


def _say_all(console: Console, statements: list[findings.Statement]) -> None:
    for statement in statements:
        _say(console, statement.headline, STYLES.get(statement.status, YELLOW))
        for line in statement.details:
            _say(console, line, indent=2)
        for line in stacks.innermost(statement.stack).splitlines():
            _say(console, line, "dim", indent=2)


def _print_costs(console: Console, costs: StepCosts, *, has_profile: bool) -> None:
    console.print()
    _say(console, costs.heading(), "bold")
    rows = costs.rows()
    width = max(len(time) for time, _, _ in rows)
    for time, share, what in rows:
        _say(console, f"{time:>{width}} {share:>4}  {what}", indent=2)
    for line in costs.remarks(has_profile=has_profile):
        _say(console, line)


def _print_profiles(console: Console, profiles: Profiles) -> None:
    if not profiles.alone:
        console.print()
        _say(console, profiles.title, "bold")
        _say_all(console, profiles.statements())
    for grid in profile_tables.grids(profiles, MOST_ROWS // 2, longest_name=60):
        console.print()
        _print_grid(console, grid)


def _console() -> Console:
    console = Console(highlight=False)
    # In a file or a pipe, a sentence stays on one line, where grep finds it.
    if not console.is_terminal:
        console.width = 200
    return console


def _print_grid(console: Console, grid: tables.Grid) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    widths = [max(map(len, column)) for column in zip(grid.headers, *grid.rows, strict=True)]
    narrow = sum(widths) + 2 * len(widths) > console.width
    for column, header in enumerate(grid.headers):
        justify: JustifyMethod = "left" if column < grid.labels else "right"
        shown = _SHORT_HEADERS.get(header, header) if narrow else header
        table.add_column(shown, justify=justify, overflow="fold", no_wrap=column not in grid.folded)
    for row, cells in enumerate(grid.rows):
        styles = (RED if (row, at) in grid.marked else "" for at in range(len(cells)))
        table.add_row(*map(Text, map(printable, cells), styles))
    console.print(table)
    if grid.caption:
        console.print(Text(grid.caption, "dim"))
