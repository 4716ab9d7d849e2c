"""Write the dashboards' JSON, which Grafana is provisioned from."""

import argparse
import sys
from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from dashboards import fleet, ranks, run

FOLDER = Path(__file__).with_name("json")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m dashboards", description=__doc__)
    parser.add_argument("--check", action="store_true", help="only fail if the JSON is out of date")
    check = parser.parse_args().check
    for name, module in {"run": run, "ranks": ranks, "fleet": fleet}.items():
        board = module.build().build()
        for number, panel in enumerate(board.panels, start=1):
            panel.id_val = number
        text = JSONEncoder(sort_keys=True, indent=2).encode(board) + "\n"
        path = FOLDER / f"{name}.json"
        if not check:
            path.write_text(text)
        elif not path.exists() or path.read_text() != text:
            sys.exit(f"{path} is out of date: run `make dashboards`")


if __name__ == "__main__":
    main()
