"""Accuracy of the record-level examples, and of adaptive clipping against fixed norms.

    python benchmarks/record_level.py SWISS_HOURLY_CSV TETOUAN_CSV [REPEATS]

Exits with 1 if a target is missed.
"""

import json
import sys
import tempfile
from pathlib import Path

import pandas as pd
from measuring import run_measured

EXAMPLES = Path(__file__).parents[1] / "examples"


def simulate(example, data, *overrides):
    with tempfile.TemporaryDirectory() as out:
        settings = [f"--set={override}" for override in overrides]
        config = EXAMPLES / f"{example}.toml"
        seconds, _ = run_measured(
            "-m", "secagg", "simulate", config, *settings, "--data", data, "--out", out
        )
        summary = json.loads((Path(out) / "summary.json").read_text())
    r2 = [client["r2"] for client in summary["per_client"].values()]
    return {
        "example": example,
        "setting": " ".join(overrides),
        "mae": summary["metrics"]["mae"],
        "least_r2": min(r2) if example == "tetouan" else None,
        "mean_r2": sum(r2) / len(r2) if example == "tetouan" else None,
        "seconds": seconds,
    }


def main(swiss, tetouan, repeats="3"):
    cases = []
    for example, data in [("utilities", swiss), ("tetouan", tetouan)]:
        cases += [(example, data), (example, data, "privacy.epsilon=inf")]
        cases += [(example, data, f"privacy.clip_norm={norm}") for norm in (0.03, 0.3, 3)]
    cases.append(("tetouan", tetouan, "statistics.bounds={}"))
    runs = pd.DataFrame(simulate(*case) for case in cases * int(repeats))
    print(runs.groupby(["example", "setting"], sort=False).mean().round(3).to_string())

    utilities, zones = (
        runs[(runs.example == e) & (runs.setting == "")] for e in ("utilities", "tetouan")
    )
    met = (utilities.mae <= 0.82).all() and (
        (zones.least_r2 >= 0.92) & (zones.mean_r2 >= 0.95)
    ).all()
    return 0 if met else "Missed: MAE 0.82 for the utilities, or R2 0.92 and 0.95 for Tetouan"


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
