"""`otel-train export`."""

import sys
from pathlib import Path

from otel_train.journal.frames import count_spans
from otel_train.otlp import otlp_json, stored


def export(path: Path, output: Path) -> None:

    notes: list[str] = []
    spans = 0
    # A failed export must not cost the file that was there, which may even be the input.
    partial = output.with_name(f"{output.name}.partial")
    target = partial if output.is_file() or not output.exists() else output
    try:
        with target.open("w") as file:
            for request in stored.read(path, notes):
                file.write(otlp_json.dumps(request) + "\n")
                spans += count_spans(request)
        if target is partial:
            partial.replace(output.resolve())
    finally:
        partial.unlink(missing_ok=True)
    for note in notes:
        print(note, file=sys.stderr)
    print(f"Wrote {spans:,} spans to {output}.", file=sys.stderr)
