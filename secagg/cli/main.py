"""Arguments and exit statuses. Each command's code is loaded only when it runs."""

import argparse
import importlib
import io
import logging
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from secagg.errors import SecaggError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="secagg",
        description="Private, auditable secure aggregation for federated learning.",
        epilog="Exit status: 0 success, 1 a check failed or the run did not finish, 2 bad input.",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(parent: Any, name: str, handler: str, summary: str) -> argparse.ArgumentParser:
        child: argparse.ArgumentParser = parent.add_parser(name, help=summary, description=summary)
        child.set_defaults(handler=handler)
        return child

    def group(name: str, summary: str) -> Any:
        return command(commands, name, "", summary).add_subparsers(required=True, metavar="COMMAND")

    demo = command(commands, "demo", "runs:demo", "run the whole system on this machine")
    simulate = command(commands, "simulate", "runs:simulate", "train on your data, on this machine")
    plan = command(commands, "plan", "plan:plan", "show a config's noise, epsilon and costs")
    audit = group("audit", "check ledgers")
    verify = command(audit, "verify", "audit:verify", "check a ledger and recompute its epsilon")
    data = group("data", "look at data files")
    check = command(data, "check", "data:check", "show how a file is read, and what looks wrong")

    check.add_argument("file", type=Path, metavar="FILE", help="a data file, or a folder of them")
    check.add_argument("--config", type=Path, help="read it with this config's data section")
    for each in (simulate, plan):
        each.add_argument("config", type=Path, metavar="CONFIG", help="a TOML file")
    for each in (simulate, plan, check):
        each.add_argument(
            "--set",
            action="append",
            default=[],
            dest="overrides",
            metavar="KEY=VALUE",
            help="change one key of the config, as in privacy.epsilon=3; may be repeated",
        )
    simulate.add_argument(
        "--data", type=Path, required=True, metavar="PATH", help="a data file, or a folder of them"
    )
    simulate.add_argument(
        "--tls", action="store_true", help="use separate processes, SuperLink and mutual TLS"
    )
    for each in (demo, simulate):
        each.add_argument(
            "--out",
            type=Path,
            required=True,
            metavar="DIR",
            help="a folder for the ledger, model, report and summary",
        )
    verify.add_argument("ledger", type=Path, metavar="LEDGER", help="the server's ledger.jsonl")
    verify.add_argument(
        "--manifest", required=True, metavar="HASH", help="the hash that the sites approved"
    )
    for each in (plan, verify, check):
        each.add_argument("--json", action="store_true", dest="as_json", help="print JSON")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = vars(_parser().parse_args(argv))
    module, function = arguments.pop("handler").split(":")
    if not (log := logging.getLogger("secagg")).handlers:
        log.addHandler(logging.StreamHandler())
        log.propagate = False
    # A name that the terminal cannot show must not stop the command.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # Being told to stop cleans up as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        getattr(importlib.import_module(f"secagg.cli.{module}"), function)(**arguments)
        sys.stdout.flush()
    except SecaggError as error:
        print(f"secagg: {error}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        print("secagg: stopped before the end", file=sys.stderr)
        return 1
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would complain again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        print(f"secagg: {error}", file=sys.stderr)
        return 1
    return 0
