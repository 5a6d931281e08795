"""A process of the demo that hosts its sites, or its key holders: ROLE FOLDER ADDRESS."""

import sys
from pathlib import Path

from secagg.client.node import Node
from secagg.config import Aggregation, Config, Privacy, Training
from secagg.ledger.store import Ledger
from secagg.pki.authority import Credentials
from secagg.privacy.budget import Budget
from secagg.processes import exit_with_parent
from secagg.protocol.manifest import Run
from secagg.study.federation import agreeing_policy
from secagg.tasks.generated import generated_households
from secagg.tasks.settings import ForecastSettings, LocalTraining
from secagg.tasks.windows import split_windows
from secagg.transport.warm_node import run_nodes

MANIFEST_FILE = "manifest.json"
# So few clients cannot afford a small epsilon.
CLIENTS = 24
CONFIG = Config(
    training=Training(rounds=8, fine_tune_steps=100),
    privacy=Privacy(epsilon=8, clip_norm=0.2),
    aggregation=Aggregation(group_size=8, trim=0.34),
)


def _sites(run: Run, work: Path) -> list[Node]:
    from secagg.tasks import models
    from secagg.tasks.training import Cohort

    task, readings = run.manifest.task, generated_households(CLIENTS)
    model = models.forecaster(ForecastSettings.model_validate(task["model"]))
    training = LocalTraining.model_validate(task["training"])
    trainers = Cohort(model, split_windows(readings)[0], training).trainers()
    policy = agreeing_policy(run, Budget(CONFIG.privacy.epsilon, CONFIG.privacy.delta, "stated"))
    return [
        Node(Ledger.open(work / name), run, (policy, trainer))
        for name, trainer in zip(readings.meters, trainers, strict=True)
    ]


def _holders(run: Run, work: Path) -> list[Node]:
    return [Node(Ledger.open(work / holder.name), run) for holder in run.manifest.holders]


def main(role: str, folder: str, address: str) -> None:
    exit_with_parent()
    work = Path(folder)
    run = Run.parse((work / MANIFEST_FILE).read_bytes())
    nodes = {"sites": _sites, "holders": _holders}[role](run, work)
    run_nodes([(node, Credentials(work / node.name)) for node in nodes], address)


if __name__ == "__main__":
    main(*sys.argv[1:])
