"""The report, in a notebook."""

import html
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from otel_train.api.run import flush
from otel_train.runtime import current

_HEIGHT_PX = 900
_Name = str | os.PathLike[str]


@dataclass(frozen=True, slots=True, repr=False)
class Report:
    """A notebook shows its page, and a terminal its verdict."""

    verdict: list[str]
    page: str
    """One whole HTML file."""

    def __repr__(self) -> str:
        return "\n".join(self.verdict)

    def _repr_html_(self) -> str:
        # A frame keeps the page's scripts and styles apart from the notebook's.
        style = f"width:100%;height:{_HEIGHT_PX}px;border:0;resize:vertical"
        source = html.escape(self.page)
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{source}"></iframe>'


def report(run: _Name | None = None, *, baseline: _Name | Sequence[_Name] | None = None) -> Report:
    """Diagnose a run, given by its id or path. As a cell's last line, it shows the page.

    By default it is this process's run, or else the newest in `otel_runs`. Raises
    FileNotFoundError if there is none to read.
    """
    from otel_train.store.journal.segments import Unreadable
    from otel_train.views import verdict
    from otel_train.views.inputs.request import read_report
    from otel_train.views.page import page

    flush()
    if run is None and current.last_folder is not None and current.last_folder.exists():
        run = current.last_folder
    names = [] if run is None else [Path(run).expanduser()]
    others = [baseline] if isinstance(baseline, str | os.PathLike) else baseline or []
    try:
        summary, comparison = read_report(names, baselines=[Path(x).expanduser() for x in others])
    except Unreadable as error:
        raise FileNotFoundError(str(error)) from None
    headlines = [each.headline for each in verdict.statements(summary, comparison)]
    return Report(headlines, page.render(summary, comparison))
