"""Time and memory to load long tables of growing size, beside a plain pandas script.

    python benchmarks/reading.py

Each load is a new process. Exits with 1 if five million rows take over 15 s or 2 GB, or if time
grows faster than the rows.
"""

import gzip
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
from measuring import run_measured

LOAD = """
import pathlib, sys
from secagg.tasks.data.loading import read_grid
from secagg.tasks.data.settings import DataSettings
read_grid(pathlib.Path(sys.argv[1]), DataSettings(meter="meter", time="time", value="kwh"))
"""
# Told the format in advance, and checking nothing.
PANDAS = """
import sys, pandas as pd
path, european = sys.argv[1], "european" in sys.argv[1]
table = pd.read_csv(path, sep=";" if european else ",", decimal="," if european else ".")
table["time"] = pd.to_datetime(table.time, format="%d.%m.%Y %H:%M" if european else "ISO8601")
table.pivot(index="meter", columns="time", values="kwh").to_numpy()
"""


def write(folder, name, rows):
    meters = 1 if "one-meter" in name else 500
    steps, random = rows // meters, np.random.default_rng()
    minutes = np.arange(steps) * np.timedelta64(1 if meters == 1 else 30, "m")
    table = pl.DataFrame(
        {
            "meter": np.repeat(np.arange(meters), steps),
            "time": np.tile(np.datetime64("2015-01-01", "ms") + minutes, meters),
            "kwh": random.exponential(1, rows).round(3),
        }
    ).with_columns(meter=pl.format("MAC{}", pl.col("meter") + 100_000))
    path = folder / name
    if name.endswith("parquet"):
        table.write_parquet(path)
    elif "european" in name:
        shuffled = table.sample(fraction=1, shuffle=True)
        plain = folder / "plain.csv"
        shuffled.write_csv(plain, separator=";", decimal_comma=True, datetime_format="%d.%m.%Y %R")
        with plain.open("rb") as source, gzip.open(path, "wb", compresslevel=1) as target:
            shutil.copyfileobj(source, target)
    else:
        table.write_csv(path, datetime_format="%F %T")


def main():
    print("| File | Rows | Load s | Load GB | `data check` s | `data check` GB | pandas s |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    cases = [("clean.csv", rows) for rows in (1_000_000, 5_000_000, 10_000_000)]
    cases += [(n, 5_000_000) for n in ("european-shuffled.csv.gz", "one-meter.csv", "m.parquet")]
    seconds, missed = {}, []
    for name, rows in cases:
        with tempfile.TemporaryDirectory() as folder:
            # In a process of its own, or its memory would count toward the children's.
            run_measured(__file__, folder, name, rows)
            path = Path(folder) / name
            load = run_measured("-c", LOAD, path)
            check = run_measured("-m", "secagg", "data", "check", path)
            plain = "" if name.endswith("parquet") else f"{run_measured('-c', PANDAS, path)[0]:.1f}"
        cells = [f"{time:.1f} | {peak / 1e9:.2f}" for time, peak in (load, check)]
        print(f"| {name} | {rows:,} | {' | '.join(cells)} | {plain} |", flush=True)
        seconds[name, rows] = load[0]
        if rows == 5_000_000 and any(time > 15 or peak > 2e9 for time, peak in (load, check)):
            missed.append(name)
    if seconds["clean.csv", 10_000_000] > 12 * seconds["clean.csv", 1_000_000]:
        missed.append("linear time")
    return f"Missed: {'; '.join(missed)}" if missed else 0


if __name__ == "__main__":
    sys.exit(write(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])) if sys.argv[1:] else main())
