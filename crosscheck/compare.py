"""Checks secagg against TensorFlow Privacy and Opacus: TFP_PYTHON OPACUS_PYTHON."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from secagg.privacy import adaptive
from secagg.privacy.accounting import SampledGaussian
from secagg.privacy.encoding import UNIT_STEPS
from secagg.tasks.gradients import ClippedSum

# isort: split
import keras

RANDOM = np.random.default_rng(0)
# Sampling rate, noise multiplier, steps and delta.
EPSILON_CASES = [
    (256 / 60000, 1.1, 14063, 1e-5),
    (1, 5, 30, 1e-5),
    (0.02, 1, 1000, 1e-6),
    (0.25, 14, 220, 1e-5),
]


def sum_case(name):
    """The inputs for the reference, and our own sum."""
    layers = keras.layers
    body = {
        "dense": [layers.Flatten(), layers.Dense(5, activation="tanh")],
        "gru": [layers.GRU(5)],
        "lstm": [layers.LSTM(5)],
    }[name]
    model = keras.Sequential([keras.Input((6, 3)), *body, layers.Dense(1)])
    features, targets = RANDOM.normal(size=(32, 6, 3)), RANDOM.normal(size=32)
    weights, clip_norm = model.get_weights(), 2.0
    columns = [c.astype(np.float32)[:, None] for c in (features, np.ones(32), targets)]
    summed = ClippedSum(model, lambda outputs, target: (outputs[..., 0] - target) ** 2)
    total, votes = summed(
        np.concatenate([w.ravel() for w in weights]), columns, clip_norm, UNIT_STEPS
    )
    assert abs(votes) < 32, "the case must clip some gradients and not others"
    case = {"model": name, "features": features, "targets": targets, "weights": weights}
    return case | {"clip_norm": clip_norm}, total * clip_norm / UNIT_STEPS


def adaptive_case():
    norms, log_factor, history = RANDOM.lognormal(1, 1, (30, 50)), 0.0, []
    rates = [adaptive.rate_at(step) for step in range(1, 31)]
    for row, rate in zip(norms, rates, strict=True):
        votes = np.where(row <= 0.1 * adaptive.clip_factor(log_factor), 1, -1)
        log_factor += adaptive.log_step(votes.mean(), rate)
        history.append(0.1 * adaptive.clip_factor(log_factor))
    return {"first": 0.1, "norms": norms, "rates": rates}, history


def ask(python, script, cases):
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump(cases, file, default=np.ndarray.tolist)
        file.flush()
        command = [python, Path(__file__).with_name(script), file.name]
        child = subprocess.run(command, capture_output=True, text=True, check=False)
    if child.returncode:
        sys.exit(child.stderr)
    return json.loads(child.stdout.splitlines()[-1])


def main(tfp_python, opacus_python):
    sums, (quantiles, our_norms) = list(map(sum_case, ("dense", "gru", "lstm"))), adaptive_case()
    cases = {"epsilon": EPSILON_CASES, "sums": [case for case, _ in sums], "adaptive": quantiles}
    tfp = ask(tfp_python, "tfp_reference.py", cases)
    opacus = ask(opacus_python, "opacus_reference.py", cases)

    checks = {}
    for at, (rate, noise, steps, delta) in enumerate(EPSILON_CASES):
        ours = SampledGaussian("row", 1, noise, rate, steps).epsilon(1, delta)
        pld, rdp, prv = tfp["pld"][at], tfp["rdp"][at], opacus[at]
        text = f"epsilon {ours:.3f}: TF Privacy {pld:.3f} (Renyi {rdp:.3f}), Opacus {prv:.3f}"
        # Opacus gives an upper bound that it lets be 0.01 off on either side.
        checks[text] = abs(ours - pld) < 0.002 * pld and ours <= rdp and abs(ours - prv) < 0.02
    for (case, ours), theirs in zip(sums, tfp["sums"], strict=True):
        gap = np.abs(ours - theirs).max() / case["clip_norm"]
        checks[f"clipped sum, {case['model']}: off by {gap:.0e} clip norms"] = gap < 1e-4
    gap = np.abs(np.divide(our_norms, tfp["clip_norms"]) - 1).max()
    checks[f"adaptive clip norms over 30 rounds: off by {gap:.0e} of themselves"] = gap < 1e-4
    for text, agrees in checks.items():
        print("agrees " if agrees else "DIFFERS", text)
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
