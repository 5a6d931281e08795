"""DP-SGD on a GRU of 64 units over 24 x 8 windows, beside Opacus and TensorFlow Privacy.

    make crosscheck  # sets up the peers' environments
    .venv/bin/python benchmarks/dpsgd.py .venv-tfp/bin/python .venv-opacus/bin/python

Gives examples a CPU second at batch 256, with clipping, noise and the optimiser's step: the median
of three stretches after a warm-up. Each method runs with one thread and with its default number,
and the better counts. Exits with 1 if a target is missed.
"""

import os
import statistics
import subprocess
import sys
import time

import numpy as np

BATCH, WINDOW, CHANNELS, UNITS = 256, 24, 8, 64
FEATURES = np.random.default_rng().standard_normal((BATCH, WINDOW, CHANNELS), np.float32)
TARGETS = FEATURES[:, -1, 0].copy()
ONE_THREAD = os.environ | dict.fromkeys(
    ["OMP_NUM_THREADS", "MKL_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"], "1"
)


def secagg_step(batched=True):
    from secagg.client.record_level import Contributions, PrivateDescent
    from secagg.protocol import arrays
    from secagg.protocol.terms import Terms
    from secagg.study.federation import Federation
    from secagg.tasks.gradients import ClippedSum

    # isort: split
    import keras

    model = keras.Sequential(
        [keras.Input((WINDOW, CHANNELS)), keras.layers.GRU(UNITS), keras.layers.Dense(1)]
    )
    summed = ClippedSum(model, lambda out, target: (out[..., 0] - target) ** 2, batched=batched)
    columns = [FEATURES[:, None], np.ones((BATCH, 1), np.float32), TARGETS[:, None]]

    class Rows(Contributions):
        unit, reach, count, statistics = "row", 1, BATCH, None

        def clipped_sum(self, model, chosen, clip_norm, clip_steps):
            calls = chosen.reshape(-1, summed.units_at_once(1) if batched else BATCH)
            batches = ([column[rows] for column in columns] for rows in calls)
            return sum(summed(model, batch, clip_norm, clip_steps)[0] for batch in batches), 0

    record = {
        "unit": "row", "reach": 1, "sampling_rate": 1, "steps": 1, "units": BATCH, "clip_norm": 1,
        "learning_rate": 0.001,
    }  # fmt: skip
    terms = Terms(
        rounds=1, clip_norm=1, noise_multiplier=1, delta=1e-5, groups=1, smallest_group=1,
        largest_group=1, colluders=0, threshold=3, record=record,
    )  # fmt: skip
    specs, weights = arrays.describe(model.get_weights()), arrays.flatten(model.get_weights())
    run = Federation.create(terms, {"site": 1}, 3, server_rule={}, task={}, arrays=specs).run
    descent = PrivateDescent(run.manifest, Rows())
    return lambda: descent(1, weights)


def opacus_step():
    import torch
    from opacus import GradSampleModule
    from opacus.layers import DPGRU
    from opacus.optimizers import DPOptimizer

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gru = DPGRU(CHANNELS, UNITS, batch_first=True)
            self.head = torch.nn.Linear(UNITS, 1)

        def forward(self, windows):
            return self.head(self.gru(windows)[0][:, -1])[:, 0]

    model, features, targets = (
        GradSampleModule(Model()),
        torch.tensor(FEATURES),
        torch.tensor(TARGETS),
    )
    optimiser = DPOptimizer(
        torch.optim.Adam(model.parameters()),
        noise_multiplier=1,
        max_grad_norm=1,
        expected_batch_size=BATCH,
    )

    def step():
        optimiser.zero_grad()
        ((model(features) - targets) ** 2).mean().backward()
        optimiser.step()

    return step


def tfp_step():
    import tensorflow as tf
    import tensorflow_privacy as tfp

    keras = tf.keras
    model = keras.Sequential(
        [keras.Input((WINDOW, CHANNELS)), keras.layers.GRU(UNITS), keras.layers.Dense(1)]
    )
    loss = keras.losses.MeanSquaredError(reduction="none")
    model.compile(tfp.DPKerasAdamOptimizer(1.0, 1.0, BATCH), loss)
    return lambda: model.train_on_batch(FEATURES, TARGETS[:, None])


STEPS = {
    "secagg": secagg_step,
    "secagg, general path": lambda: secagg_step(batched=False),
    "Opacus": opacus_step,
    "TensorFlow Privacy": tfp_step,
}


def measure(name):
    step, rates = STEPS[name](), []
    step()
    step()
    for _ in range(3):
        start, steps = time.process_time(), 0
        while time.process_time() - start < 3:
            step()
            steps += 1
        rates.append(steps * BATCH / (time.process_time() - start))
    print(statistics.median(rates))


def main(tfp_python, opacus_python):
    pythons, rates = {"Opacus": opacus_python, "TensorFlow Privacy": tfp_python}, {}
    print("| Method | Examples a CPU second | Times slower |\n| --- | --- | --- |")
    for name in STEPS:
        command = [pythons.get(name, sys.executable), __file__, name]
        for env in (os.environ, ONE_THREAD):
            child = subprocess.run(command, capture_output=True, text=True, check=False, env=env)
            if child.returncode:
                return child.stderr
            rates[name] = max(rates.get(name, 0), float(child.stdout.splitlines()[-1]))
        print(f"| {name} | {rates[name]:,.0f} | {rates['secagg'] / rates[name]:.1f} |", flush=True)
    met = rates["secagg"] >= max(5 * rates["Opacus"], 50 * rates["TensorFlow Privacy"])
    return 0 if met else "Missed: 5 times Opacus and 50 times TensorFlow Privacy"


if __name__ == "__main__":
    sys.exit(measure(sys.argv[1]) if len(sys.argv) == 2 else main(*sys.argv[1:]))
