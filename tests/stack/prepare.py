"""Gets every program that the stack's tests need."""

import sys

from collector.native import programs
from tests.stack import compose

if __name__ == "__main__":
    try:
        for name in ("otelcol-contrib", *programs.GO_PACKAGES):
            programs.program(name)
        compose.command()
    except programs.StackError as error:
        sys.exit(f"error: {error}")
