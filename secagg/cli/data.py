"""secagg data"""

import json
from dataclasses import asdict
from datetime import date
from pathlib import Path
from typing import Any

from secagg.cli.printing import print_json, print_paragraph, print_rows
from secagg.config import load_config
from secagg.errors import SecaggError
from secagg.tasks.data import check as checking

_MOST_SHOWN = 30


def check(file: Path, config: Path | None, overrides: list[str], as_json: bool) -> None:
    result = checking.check(file, load_config(config, overrides).data)
    if as_json:
        print_json(asdict(result))
    else:
        _print(result)
    if result.errors:
        raise SecaggError(result.errors[0])


def _print(result: checking.Check) -> None:
    how = ", ".join(f"{key} {value!r}" for key, value in result.format.items())
    facts = {"Read as": how, "Rows": f"{result.rows:,}"}
    if result.start is not None:
        facts["Time"] = f"{result.start} to {result.end}"
    if result.meters:
        facts["Readings"] = (
            f"{result.readings:,}, of {result.meters:,} meter(s), every {result.step}"
        )
    print_rows(facts)

    print(f"\nColumns ({len(result.columns):,})")
    print_rows(
        {
            _toml(name): f"{kind}, sum {result.sums[name]:,.10g}" if name in result.sums else kind
            for name, kind in list(result.columns.items())[:_MOST_SHOWN]
        }
    )
    if hidden := max(len(result.columns) - _MOST_SHOWN, 0):
        print(f"  and {hidden:,} more, which --json lists")

    print("\nProblems" if result.problems else "\nNo problem found")
    for problem in result.problems[:_MOST_SHOWN]:
        print_paragraph(f"- {problem}")
    if hidden := max(len(result.problems) - _MOST_SHOWN, 0):
        print(f"- and {hidden:,} more, which --json lists")

    if not result.suggested:
        print("\nNo time column with readings was found, so no data section is suggested.")
        return
    print("\nFor the config. Check the meter above all: each one becomes a client.\n\n[data]")
    for key, value in result.suggested.items():
        print(f"{key} = {_toml(value)}")


def _toml(value: Any) -> str:
    if isinstance(value, list):
        texts = list(map(_toml, value))
        return (
            texts[0] if len(value) == 1 and isinstance(value[0], str) else f"[{', '.join(texts)}]"
        )
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{_toml(key)} = {_toml(each)}' for key, each in value.items())} }}"
    if isinstance(value, date):
        return value.isoformat()
    return json.dumps(value, ensure_ascii=False)
