"""Text for the terminal."""

import json
import shutil
import textwrap
from collections.abc import Mapping
from typing import Any


def print_json(figures: Mapping[str, Any]) -> None:
    print(json.dumps(figures, indent=2, allow_nan=False, default=str))


def print_paragraph(text: str) -> None:
    print(
        textwrap.fill(
            text,
            min(shutil.get_terminal_size().columns, 100),
            break_on_hyphens=False,
            break_long_words=False,
        )
    )


def print_rows(rows: Mapping[str, object]) -> None:
    width = max(map(len, rows))
    for label, value in rows.items():
        print(f"  {label:<{width}}  {value}")
