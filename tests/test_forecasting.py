from dataclasses import replace

import keras
import numpy as np
import pytest
from forecasts import RECORD, experiment, trained
from scipy import stats

from secagg.protocol import arrays
from secagg.tasks import models
from secagg.tasks.generated import generated_households
from secagg.tasks.metrics import forecast_metrics
from secagg.tasks.readings import Readings, divide
from secagg.tasks.settings import ForecastSettings
from secagg.tasks.windows import Windows

MODELS = ["seasonal", "dense", "lstm", "gru", "bilstm", "lstm-gru"]
AHEAD = ForecastSettings(model="dense", window=10, horizon=3, calendar=True)


def cut(values, task=None, inputs=None, test_from=0, test=True):
    readings = Readings(list("ab"[: len(values)]), values, 3600, test_from, "", "", inputs=inputs)
    return Windows.cut([readings], task or ForecastSettings(), test=test)


def test_windows_never_span_a_gap_or_two_meters():
    values = np.arange(800.0).reshape(2, 400)
    values[0, 200] = np.nan
    windows = cut(values)
    assert windows.truth.tolist() == [*range(168, 200), *range(369, 400), *range(568, 800)]
    assert np.array_equal(windows.last_value, windows.truth - 1)
    assert np.array_equal(windows.day_before, windows.truth - 24)
    assert np.array_equal(windows.usual, windows.truth - 96)


def test_a_gap_in_an_input_is_a_gap_too():
    values, inputs = np.arange(40.0)[None], np.ones((1, 40, 1), np.float32)
    inputs[0, 20] = np.nan
    windows = cut(values, AHEAD, inputs)
    assert windows.truth.tolist() == [*range(12, 20), *range(33, 40)]
    assert np.array_equal(windows.last_value, windows.truth - 3)


@pytest.mark.parametrize(("task", "first", "last"), [(None, 132, 299), (AHEAD, 288, 297)])
def test_a_window_sees_only_its_own_stretch_before_the_horizon(task, first, last):
    values = np.random.default_rng(0).random((1, 400))
    changed = np.full_like(values, 1e15)
    changed[0, first : last + 1] = values[0, first : last + 1]
    one, other = (
        cut(v, task, task and v[..., None].astype(np.float32), test_from=300)
        for v in (values, changed)
    )
    assert np.array_equal(one.features[0], other.features[0])
    assert (one.scale[0], one.usual[0]) == (other.scale[0], other.usual[0])


def test_no_test_reading_is_in_a_training_window():
    assert cut(np.arange(400.0)[None], test_from=300, test=False).truth.max() == 299


@pytest.mark.parametrize("task", [None, AHEAD])
def test_features_do_not_depend_on_a_households_level(task):
    values = generated_households(1).values
    np.testing.assert_allclose(
        cut(values, task).features, cut(values * 1000, task).features, atol=1e-5
    )


def test_a_meters_site_does_not_depend_on_the_others():
    readings = generated_households(20)
    before, after = divide(readings, 3), divide(readings.of_meters(list(range(1, 20))), 3)
    assert all(
        set(before[site].meters) - set(after[site].meters) <= {readings.meters[0]}
        for site in before
    )
    assert sum(len(site.meters) for site in before.values()) == 20


def test_metrics():
    metrics = forecast_metrics(np.array([1.0, 2, 6, 4]), np.array([1.0, 3, 3, 5]))
    assert metrics == pytest.approx(
        {"mae": 1.25, "mse": 2.75, "rmse": 2.75**0.5, "median_ae": 1, "r2": 1 - 2.75 / 2}
    )
    assert forecast_metrics(np.ones(2), np.zeros(2))["r2"] is None


@pytest.mark.parametrize("name", MODELS)
def test_the_planned_size_is_the_models(name):
    settings = ForecastSettings(model=name, hidden_units=3, calendar=name != "seasonal")
    inputs = 0 if name == "seasonal" else 2
    assert settings.parameters(inputs) == models.forecaster(settings, inputs).count_params()


@pytest.mark.parametrize(
    ("name", "alone"), [("seasonal", False), ("seasonal", True), ("lstm-gru", False)]
)
def test_training_together_equals_keras_training_each_client_alone(name, alone):
    """Each client has 32 training windows, so that a batch is all of them."""
    keys = {"task.model": name, "training.batch_size": 32} | (
        {} if name == "seasonal" else {"task.window": 4}
    )
    readings = replace(generated_households(4), test_from=32 + (168 if name == "seasonal" else 4))
    readings.values[[1, 3]] = np.nan
    task, steps = experiment(readings, keys).task, 5
    model, windows = task.model, task.train
    start = model.get_weights()
    together = task.cohort.train(arrays.flatten(start), windows.features, steps, alone=alone)
    forecasts = task.cohort.predict(together, windows)
    assert np.array_equal(together[1], arrays.flatten(start))

    for client, rows in [(0, slice(0, 32)), (2, slice(32, 64))]:
        scale, features = windows.scale[rows], windows.features[rows]
        target = (windows.truth - windows.usual)[rows] / scale
        model.set_weights(start)
        rate = keras.optimizers.schedules.PolynomialDecay(0.01 if alone else 0.5, steps, 0)
        model.compile((keras.optimizers.Adam if alone else keras.optimizers.SGD)(rate), "mae")
        for _ in range(steps):
            model.train_on_batch(features, target, sample_weight=scale / scale.mean())
        np.testing.assert_allclose(together[client], arrays.flatten(model.get_weights()), atol=1e-4)
        expected = windows.usual[rows] + scale * model(features).numpy()[:, 0]
        np.testing.assert_allclose(forecasts[rows], expected, atol=1e-3)


LEVELS = {"client": {}, "customer": RECORD | {"privacy.unit": "customer", "privacy.units": 4}}


@pytest.mark.parametrize("level", LEVELS)
def test_statistics_come_back_through_the_encrypted_sum_and_are_charged(level):
    readings, random = generated_households(8), np.random.default_rng(0)
    change = np.diff(readings.values, axis=1, append=0)
    inputs = np.dstack([random.uniform(5, 60, change.shape), change - 900, 0 * change])
    keys = {
        "privacy.epsilon": 1e5, "task.model": "dense", "training.rounds": 4,
        "data.inputs": '["noise", "oracle", "flat"]', "statistics.bounds.flat": [-1, 1],
        "statistics.select": 1, "statistics.error_bound": 2, "statistics.share": 0.5,
    }  # fmt: skip
    run, model = trained(replace(readings, inputs=inputs.astype(np.float32)), keys | LEVELS[level])
    results = run.results(model)
    released = results["released"]
    assert released["bounds"] == {"noise": [4, 64], "oracle": [-1024, -256], "flat": [-1, 1]}
    assert released["selected"] == ["oracle"]
    assert released["feature_scores"] == pytest.approx(
        {"noise": 0, "oracle": 1, "flat": 0}, abs=0.06
    )
    assert released["metrics"]["mae"] == pytest.approx(results["metrics"]["mae"], abs=0.02)
    assert not run.task.scaled(run.task.train.features, model)[..., [-3, -1]].any()
    terms = run.federation.run.manifest.terms
    assert terms.rounds == 2 + 4 + 2 and terms.epsilon("stated") == pytest.approx(1e5, rel=1e-4)


@pytest.mark.parametrize("level", LEVELS)
def test_a_statistics_noise_is_what_the_terms_say(level):
    readings = generated_households(8)
    readings = replace(readings, inputs=np.ones((*readings.values.shape, 40), np.float32))
    keys = {"task.model": "dense", "task.window": 2, "training.rounds": 1, "statistics.share": 3}
    names = str([str(n) for n in range(40)])
    run, model = trained(readings, keys | {"data.inputs": names} | LEVELS[level])
    manifest = run.federation.run.manifest
    noise = model[manifest.slots.survey] / manifest.terms.mean_deviation(len(manifest.members), 3)
    assert stats.kstest(noise, "norm").pvalue > 1e-6 and noise.std() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("start", [-3, 3])
def test_the_clip_norm_finds_its_level_from_a_bad_start(level, start, monkeypatch):
    keys = {"privacy.epsilon": 1e4, "training.rounds": 25} | LEVELS[level]
    usual = trained(generated_households(8), keys)
    for name, first in [("_FIRST_UPDATE_NORM", 0.1), ("_FIRST_GRADIENT_NORM", 1)]:
        monkeypatch.setattr(f"secagg.plan.{name}", first * np.exp(start))
    far = trained(generated_households(8), keys)
    norms = [run.task.released(model)["clip_norm"] for run, model in (usual, far)]
    assert abs(np.log(norms[0] / norms[1])) < 1.2
