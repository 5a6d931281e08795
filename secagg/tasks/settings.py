"""The settings that say what is learned, and how."""

from typing import Literal

from pydantic import Field

from secagg.settings import Settings
from secagg.tasks.windows import FEATURES


class ForecastSettings(Settings):
    kind: Literal["forecast"] = "forecast"
    hidden_units: int = Field(4, ge=1, le=4096)

    @property
    def parameters(self) -> int:
        """The size of `models.forecaster`, which planning needs without loading TensorFlow."""
        return (FEATURES + 2) * self.hidden_units + FEATURES + 1


class LocalTraining(Settings):
    # Plain gradient descent, in each round.
    local_steps: int = Field(4, ge=1, le=1_000_000)
    learning_rate: float = Field(0.5, gt=0)
    batch_size: int = Field(256, ge=1, le=65536)
    # Adam, when a client trains alone: after the last round, or as the local-only baseline.
    fine_tune_steps: int = Field(0, ge=0, le=1_000_000)
    local_only_steps: int = Field(100, ge=1, le=1_000_000)
    adam_learning_rate: float = Field(0.01, gt=0)
