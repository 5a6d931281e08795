"""A forecasting run on data that this machine holds whole, so exact metrics can be worked out."""

from typing import Any

import keras
import numpy as np

from secagg.plan import Plan
from secagg.protocol import arrays
from secagg.protocol.arrays import Vector
from secagg.protocol.manifest import ServerRule
from secagg.server.rounds import Server
from secagg.study.progress import Progress
from secagg.tasks import models
from secagg.tasks.metrics import Metrics, forecast_metrics
from secagg.tasks.readings import Readings
from secagg.tasks.training import Cohort
from secagg.tasks.windows import Windows

_NOTE = (
    "These metrics are exact. They were worked out from the raw data, outside the protocol, so "
    "they are outside the guarantee, and so is any setting chosen by looking at them."
)


class Experiment:
    def __init__(self, plan: Plan, readings: Readings, train: Windows, test: Windows) -> None:
        self._config, self._readings, self._test = plan.config, readings, test
        self._model = models.forecaster(plan.config.task)
        self._specs = arrays.describe(self._model.get_weights())
        self.initial_model = arrays.flatten(self._model.get_weights())
        self.cohort = Cohort(self._model, train, plan.config.training)
        self._mae_by_round = [self._score(self.initial_model)["mae"]]

    def manifest_fields(self) -> dict[str, Any]:
        config = self._config
        return {
            "server_rule": config.aggregation.model_dump(include=set(ServerRule.model_fields)),
            "arrays": self._specs,
            "task": {
                "model": config.task.model_dump(),
                "training": config.training.model_dump(exclude={"rounds"}),
                "steps_per_day": self._readings.steps_per_day,
            },
        }

    def train(self, server: Server, progress: Progress) -> Vector:
        rounds = server.run.manifest.terms.rounds
        while server.rounds_done < rounds:
            server.run_round()
            mae = self._score(server.model)["mae"]
            self._mae_by_round.append(mae)
            progress.round_done(
                server.run, server.rounds_done, f"MAE {mae:.4g} {self._readings.unit}"
            )
        server.close()
        return server.model

    def keras_model(self, weights: Vector) -> keras.Model:
        self._model.set_weights(arrays.unflatten(weights, self._specs))
        return self._model

    def results(self, shared: Vector) -> dict[str, Any]:
        test, training = self._test, self._config.training
        forecast = self.cohort.predict(shared, test)
        ends = np.cumsum(test.counts)[:-1]
        pieces = zip(np.split(forecast, ends), np.split(test.truth, ends), strict=True)
        fine_tuned = None
        if training.fine_tune_steps:
            fine_tuned = self._score(self.cohort.train_alone(shared, training.fine_tune_steps))
        alone = self.cohort.train_alone(self.initial_model, training.local_only_steps)
        return {
            "data": {
                "source": self._readings.source,
                "unit": self._readings.unit,
                "test_rows": len(test.truth),
            },
            "metrics_note": _NOTE,
            "metrics": forecast_metrics(forecast, test.truth),
            "fine_tuned": fine_tuned,
            "baselines": {
                "last_value": forecast_metrics(test.last_value, test.truth),
                "day_before": forecast_metrics(test.day_before, test.truth),
                "weekly_median": forecast_metrics(test.usual, test.truth),
                "local_only": self._score(alone),
            },
            "mae_by_round": self._mae_by_round,
            "per_client": {
                name: forecast_metrics(*piece)
                for name, piece in zip(self._readings.meters, pieces, strict=True)
            },
        }

    def _score(self, weights: Vector) -> Metrics:
        return forecast_metrics(self.cohort.predict(weights, self._test), self._test.truth)
