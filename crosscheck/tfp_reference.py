"""TensorFlow Privacy's answers, in an environment of its own: CASES_JSON in, JSON out."""

import json
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf
import tensorflow_privacy as tfp
from tensorflow_privacy.privacy.analysis import compute_dp_sgd_privacy_lib as analysis


def epsilon(rate, noise_multiplier, steps, delta, accountant):
    return analysis._compute_dp_sgd_example_privacy(
        steps * rate - 1e-9,
        noise_multiplier,
        delta,
        False,
        rate,
        analysis.AccountantType[accountant],
    )


def clipped_sum(case):
    layers = tf.keras.layers
    body = {
        "dense": lambda: [layers.Flatten(), layers.Dense(5, activation="tanh")],
        "gru": lambda: [layers.GRU(5)],
        "lstm": lambda: [layers.LSTM(5)],
    }[case["model"]]()
    features, targets = (np.array(case[name], np.float32) for name in ("features", "targets"))
    model = tf.keras.Sequential([tf.keras.Input(features.shape[1:]), *body, layers.Dense(1)])
    model.set_weights([np.array(weight) for weight in case["weights"]])
    optimiser = tfp.DPKerasSGDOptimizer(case["clip_norm"], 0.0, len(features))
    with tf.GradientTape() as tape:
        losses = (model(features)[:, 0] - targets) ** 2
    means = optimiser._compute_gradients(losses, model.trainable_variables, tape=tape)
    return [float(value) * len(features) for mean, _ in means for value in mean.numpy().ravel()]


def clip_norms(case):
    """The norm after each round of its quantile estimator, without noise."""
    estimate, history = case["first"], []
    for norms, rate in zip(case["norms"], case["rates"], strict=True):
        query = tfp.QuantileEstimatorQuery(estimate, 0.5, rate, 0.0, len(norms), True)
        state = query.initial_global_state()
        total, parameters = query.initial_sample_state(0.0), query.derive_sample_params(state)
        for norm in norms:
            total = query.accumulate_record(parameters, total, tf.constant(norm))
        estimate = float(query.get_noised_result(total, state)[0])
        history.append(estimate)
    return history


if __name__ == "__main__":
    cases = json.loads(Path(sys.argv[1]).read_text())
    answers = {
        "pld": [epsilon(*case, "PLD") for case in cases["epsilon"]],
        "rdp": [epsilon(*case, "RDP") for case in cases["epsilon"]],
        "sums": list(map(clipped_sum, cases["sums"])),
        "clip_norms": clip_norms(cases["adaptive"]),
    }
    print(json.dumps(answers))
