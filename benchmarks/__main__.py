import argparse
import json
from importlib import import_module

# Each module has `configure(parser)`, and `measure(arguments)`, which returns its figures.
BENCHMARKS = {
    "banking_jobs": "BANKING77 requests as whole jobs, through Temporal and Postgres",
    "routing": "Accuracy, calibration and coverage of the tool head, beside semantic-router",
    "arguments": "Whole calls with their arguments, on SNIPS and BFCL",
    "trajectories": "The next tool of recorded conversations",
    "heads": "The action, risk, schema and instruction heads on held-out cases",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    commands = parser.add_subparsers(required=True)
    for name, summary in BENCHMARKS.items():
        module = import_module(f"benchmarks.{name}")
        command = commands.add_parser(name.replace("_", "-"), help=summary, description=summary)
        command.add_argument("--json", action="store_true", help="print the figures on one line")
        command.set_defaults(measure=module.measure)
        module.configure(command)
    arguments = parser.parse_args()
    figures = arguments.measure(arguments)
    print(json.dumps(figures, indent=None if arguments.json else 2))
    raise SystemExit(0 if figures.get("passed", True) else 1)


if __name__ == "__main__":
    main()
