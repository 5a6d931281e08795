"""Accuracy, time and memory of `secagg simulate` on the households example.

    python benchmarks/households.py HOURLY_CSV [REPEATS]

Runs all households, and every fourth one. Exits with 1 if a target for the full set is missed.
"""

import json
import sys
import tempfile
from pathlib import Path

import pandas as pd
from measuring import run_measured

CONFIG = Path(__file__).parents[1] / "examples" / "households.toml"


def simulate(data, epsilon, clip_norm, folder):
    out = Path(tempfile.mkdtemp(dir=folder))
    settings = [f"--set=privacy.epsilon={epsilon}"]
    if clip_norm != "default":
        settings.append(f"--set=privacy.clip_norm={clip_norm}")
    seconds, peak = run_measured(
        "-m", "secagg", "simulate", CONFIG, *settings, "--data", data, "--out", out
    )
    summary = json.loads((out / "summary.json").read_text())
    return {
        "clients": summary["clients"],
        "epsilon": epsilon,
        "clip_norm": clip_norm,
        "groups": summary["groups"],
        "shared": summary["metrics"]["mae"],
        "fine_tuned": summary["fine_tuned"]["mae"],
        **{name: metrics["mae"] for name, metrics in summary["baselines"].items()},
        "seconds": seconds,
        "gigabytes": peak / 1e9,
    }


def main(data, repeats="3"):
    with tempfile.TemporaryDirectory() as folder:
        table, quarter = pd.read_csv(data), Path(folder) / "quarter.csv"
        table[table.meter.isin(table.meter.unique()[3::4])].to_csv(quarter, index=False)
        cases = [(data, "inf"), (data, "1"), *((quarter, e) for e in ("inf", "3", "1", "0.25"))]
        cases = [(*case, "default") for case in cases]
        cases += [(quarter, "3", norm) for norm in ("0.01", "0.1", "1")]
        runs = pd.DataFrame(simulate(*case, folder) for case in cases * int(repeats))
    grouped = runs.groupby(["clients", "epsilon", "clip_norm"], sort=False)
    print(grouped.mean().assign(worst_shared=grouped.shared.max()).round(3).to_string())

    full = runs[runs.clients == runs.clients.max()]
    private, clear = full[full.epsilon == "1"], full[full.epsilon == "inf"]
    targets = {
        "MAE at most 0.81": private.shared <= 0.81,
        "within 2% of no noise": private.shared <= 1.02 * clear.shared.min(),
        "fine-tuned within 1% of local-only": private.fine_tuned <= 1.01 * private.local_only,
        "under 2 minutes and 2 GB": (private.seconds < 120) & (private.gigabytes < 2),
    }
    missed = [target for target, met in targets.items() if not met.all()]
    return f"Missed: {'; '.join(missed)}" if missed else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
