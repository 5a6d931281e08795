"""A whole federation in this process: the deployed server and nodes, with real encryption."""

from contextlib import closing
from pathlib import Path
from typing import Any

from secagg.config import Config
from secagg.errors import InputError
from secagg.plan import Plan
from secagg.privacy.budget import Budget
from secagg.server.rounds import Server
from secagg.study import outputs
from secagg.study.federation import Federation
from secagg.study.progress import Progress
from secagg.tasks.readings import Readings
from secagg.tasks.windows import split_windows
from secagg.transport.apps import GridNetwork, client_app
from secagg.transport.in_process import InProcessGrid


def simulate(config: Config, readings: Readings, out: Path, progress: Progress) -> dict[str, Any]:
    """Each meter is a client."""
    plan = Plan.make(config, len(readings.meters))
    weights = dict.fromkeys(readings.meters, 1.0)
    if unknown := sorted(config.aggregation.weights.keys() - weights.keys()):
        raise InputError(f"aggregation.weights names clients that are not in the data: {unknown}")
    windows = split_windows(readings)
    outputs.prepare(out)
    progress.say(f"{plan.clients} clients in {plan.terms.groups} group(s), from {readings.source}")
    for warning in plan.warnings:
        progress.say(f"Warning: {warning}")

    # TensorFlow takes seconds to load, so bad input is refused first.
    from secagg.study.experiment import Experiment

    experiment = Experiment(plan, readings, *windows)
    federation = Federation.create(
        plan.terms,
        weights | config.aggregation.weights,
        config.federation.holders,
        **experiment.manifest_fields(),
    )
    with closing(federation):
        budget = Budget(config.privacy.epsilon, config.privacy.delta, "stated")
        nodes = federation.nodes(budget, experiment.cohort.trainers())
        network = GridNetwork(InProcessGrid(list(map(client_app, nodes))), deadline=0)
        server = Server(federation.server, federation.run, network, experiment.initial_model)
        shared = experiment.train(server, progress)
        progress.say("Verifying the ledger and training the baselines")
        return outputs.write(out, federation, experiment, shared)
