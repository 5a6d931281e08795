"""What each round is for, and what the model's vector holds besides weights.

Statistics travel in ordinary rounds, under the same mechanism and at the same charge. Their
results, and the adaptive clip norm, ride in the model's vector, so the ledger's hashes cover them.
A server that lies about them can only spoil the model: no noise depends on them.
"""

from dataclasses import dataclass
from typing import Literal

from pydantic import NonNegativeInt

from secagg.settings import Settings

Phase = Literal["survey", "train", "evaluation"]


@dataclass(frozen=True)
class Slots:
    weights: slice
    # The logarithm of the clip norm over its starting value. Empty for a fixed norm.
    clip: slice
    survey: slice
    evaluation: slice

    @property
    def size(self) -> int:
        return int(self.evaluation.stop)

    def of(self, phase: Phase) -> slice:
        return {"survey": self.survey, "train": self.weights, "evaluation": self.evaluation}[phase]


class Schedule(Settings):
    adaptive_clipping: bool = False
    # Before training.
    survey_rounds: NonNegativeInt = 0
    survey_size: NonNegativeInt = 0
    # After it.
    evaluation_rounds: NonNegativeInt = 0
    evaluation_size: NonNegativeInt = 0

    def training_rounds(self, rounds: int) -> int:
        return rounds - self.survey_rounds - self.evaluation_rounds

    def phase(self, round_number: int, rounds: int) -> Phase:
        if round_number <= self.survey_rounds:
            return "survey"
        return "train" if round_number <= rounds - self.evaluation_rounds else "evaluation"

    def slots(self, weights: int) -> Slots:
        survey = weights + self.adaptive_clipping
        evaluation = survey + self.survey_size
        return Slots(
            slice(0, weights),
            slice(weights, survey),
            slice(survey, evaluation),
            slice(evaluation, evaluation + self.evaluation_size),
        )
