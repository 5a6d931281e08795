"""A run's config: a TOML file, checked as a whole."""

import math
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, ValidationError, field_validator, model_validator

from secagg.errors import InputError
from secagg.protocol.manifest import (
    MOST_MEMBERS,
    ClipNorm,
    Delta,
    Rounds,
    ServerRule,
    holder_problems,
)
from secagg.settings import Settings, list_problems, problems_in
from secagg.tasks.data.settings import DataSettings
from secagg.tasks.settings import ForecastSettings, LocalTraining

_LEAST_EPSILON, _MOST_EPSILON = 1e-4, 1e6


class Privacy(Settings):
    epsilon: float = Field(1.0, allow_inf_nan=True)
    delta: Delta = 1e-5
    clip_norm: ClipNorm = 0.1
    # By default, fewer than half of the smallest group.
    colluders: int | None = Field(None, ge=0)

    @field_validator("epsilon")
    @classmethod
    def _check_epsilon(cls, epsilon: float) -> float:
        if not (_LEAST_EPSILON <= epsilon <= _MOST_EPSILON or epsilon == math.inf):
            raise ValueError(
                f"should be from {_LEAST_EPSILON:g} to {_MOST_EPSILON:g}, or inf for no noise "
                f"(got {epsilon:g})"
            )
        return epsilon


class Training(LocalTraining):
    rounds: Rounds = 30


class Aggregation(ServerRule):
    # By default, as small as the noise allows.
    group_size: int | None = Field(None, ge=1)
    # The share of a group that may fail to reply without the group being lost.
    dropout: float = Field(0.1, ge=0, lt=1)
    # Public, so never taken from the data. A client that is not named has weight 1.
    weights: dict[str, Annotated[float, Field(gt=0)]] = Field(default_factory=dict)


class Parties(Settings):
    # For `plan`, which reads no data. A simulation counts the meters in its data instead.
    clients: int | None = Field(None, ge=1, le=MOST_MEMBERS)
    holders: int = 4
    threshold: int | None = None

    @property
    def needed(self) -> int:
        if self.threshold is not None:
            return self.threshold
        return self.holders - 1 if self.holders > 3 else self.holders

    @model_validator(mode="after")
    def _check(self) -> Self:
        for problem in holder_problems(self.holders, self.needed):
            raise ValueError(problem)
        return self


class Config(Settings):
    data: DataSettings = DataSettings()
    task: ForecastSettings = ForecastSettings()
    training: Training = Training()
    privacy: Privacy = Privacy()
    aggregation: Aggregation = Aggregation()
    federation: Parties = Parties()


def load_config(path: Path | None, overrides: Sequence[str] = ()) -> Config:
    try:
        tables = tomllib.loads(path.read_text(encoding="utf-8-sig")) if path else {}
    except OSError as error:
        raise InputError(f"cannot read the config {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"the config {path} is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"the config {path} is not valid TOML: {error}") from None
    problems = [problem for override in overrides if (problem := _apply(override, tables))]
    try:
        config = Config.model_validate(tables, strict=True)
    except ValidationError as error:
        problems += problems_in(error)
    if problems:
        raise InputError(list_problems(f"the config {path}" if path else "--set", problems))
    return config


def _apply(override: str, tables: dict[str, Any]) -> str | None:
    """Set one `key=value`, or say why not. A value that is not TOML is taken as text."""
    key, equals, text = override.partition("=")
    if not equals:
        return f"--set {override}: should be key=value, as in privacy.epsilon=3"
    *sections, name = key.strip().split(".")
    for section in sections:
        tables = tables.setdefault(section, {})
        if not isinstance(tables, dict):
            return f"--set {override}: {section} is not a table"
    try:
        tables[name] = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        tables[name] = text.strip()
    return None
