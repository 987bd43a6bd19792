import argparse
import json
import sys
from importlib import import_module

# Each module has `configure(parser)`, and `measure(arguments)`, which returns its figures.
BENCHMARKS = {
    "banking_jobs": "BANKING77 requests as whole jobs, through Temporal and Postgres",
    "stream": "System 1's share of a stream of requests, learning from the planner alone, beside TRACER",
    "certificates": "how often a certificate is false, in simulations",
    "routing": "accuracy, calibration and coverage of the tool head, beside semantic-router",
    "chaos": "payments through an unreliable bank under kills, freezes and deploys, judged by its ledger",
    "growth": "the CPU and storage of a context, goal, result and conversation at ten times the size",
    "fairness": "one tenant's short job while another floods the worker",
    "families": "the CPU of a job with 100 and 1,000 children, and of jobs that wait on timers",
    "recovery": "how soon the jobs of a killed worker go on",
    "long_job": "the cost of a step early and late in a job of 5,000",
    "steps": "what steps and short jobs cost, beside pydantic-ai, LangGraph and DBOS",
    "gateway": "an allowed read through the gateway, beside a direct MCP call and a one-step job",
    "decisions": "the latency and throughput of a whole decision, beside eager torch and semantic-router",
    "gpu": "speed and parity of each back end on a GPU, with no service and no network",
    "scale": "10,000 waiting jobs, and listings over a million audit rows",
    "arguments": "whole calls with their arguments, on SNIPS",
    "first_day": "what System 1 takes with examples alone: the shop, HINT3 and a German agent",
    "trajectories": "the next tool of recorded conversations",
    "heads": "the action, risk, schema and instruction heads on held-out cases",
    "questions": "trained and described choice, score and yes/no questions",
    "shop_stream": "LLM calls and wrong writes over 300 shop jobs, with and without playbooks",
    "console": "the console's pages over a million audit rows",
    "replay": "replay of 10,000 decisions: whether they reproduce, and in what memory",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    commands = parser.add_subparsers(required=True)
    for name, summary in BENCHMARKS.items():
        word = name.replace("_", "-")
        command = commands.add_parser(word, help=summary, description=summary)
        command.add_argument("--json", action="store_true", help="print the figures on one line")
        if sys.argv[1:2] == [word]:
            module = import_module(f"benchmarks.{name}")
            command.set_defaults(measure=module.measure)
            module.configure(command)
    arguments = parser.parse_args()
    figures = arguments.measure(arguments)
    print(json.dumps(figures, indent=None if arguments.json else 2))
    raise SystemExit(0 if figures.get("passed", True) else 1)


if __name__ == "__main__":
    main()
