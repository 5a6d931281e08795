"""secagg demo and secagg simulate"""

import shlex
import sys
from pathlib import Path
from typing import Any

from secagg.cli.printing import print_rows
from secagg.config import load_config
from secagg.privacy.accounting import CLIENT, format_epsilon
from secagg.protocol.terms import describe_unit
from secagg.study.progress import Progress

_PROGRESS = Progress(lambda line: print(line, file=sys.stderr, flush=True))


def demo(out: Path) -> None:
    from secagg.study import demo

    _print_summary(demo.demo(out, _PROGRESS), out)


def simulate(config: Path, overrides: list[str], data: Path, out: Path, tls: bool) -> None:
    settings = load_config(config, overrides)
    from secagg.study import simulation
    from secagg.tasks.data.loading import read_meters

    readings = read_meters(data, settings.data)
    _print_summary(simulation.simulate(settings, readings, out, _PROGRESS, tls=tls), out)


def _print_summary(summary: dict[str, Any], out: Path) -> None:
    if summary["epsilon"] is None:
        print("\nNo noise was added, so there is no guarantee.")
    elif summary["unit"] != CLIENT:
        epsilon, unit = format_epsilon(summary["epsilon"]), describe_unit(summary["unit"])
        print(
            f"\nEpsilon {epsilon} at delta {summary['delta']:g} for each {unit} of one site's data."
        )
    else:
        print(
            f"\nEpsilon {format_epsilon(summary['epsilon'])} at delta {summary['delta']:g}, with "
            f"up to {summary['colluders']} colluding client(s); "
            f"{format_epsilon(summary['epsilon_if_all_collude'])} if everybody else colludes."
        )
    print(f"Test MAE in {summary['data']['unit']} (exact, so outside the guarantee):")
    scores = {"shared model": summary["metrics"], "fine-tuned": summary["fine_tuned"]}
    scores |= {name.replace("_", " "): score for name, score in summary["baselines"].items()}
    print_rows(
        {name: f"{s['mae']:.4g}" for name, s in scores.items() if s and s["mae"] is not None}
    )
    ledger = shlex.quote(str(out / "ledger.jsonl"))
    print(f"Report: {out / 'report.html'}")
    print(f"Check:  secagg audit verify {ledger} --manifest {summary['manifest']}")
