"""The whole system on loopback: CA, SuperLink, gateway, server, key holders and sites."""

import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from secagg.errors import SecaggError
from secagg.ledger.store import Ledger
from secagg.pki.authority import Authority
from secagg.plan import Plan
from secagg.processes import child_process
from secagg.protocol.sizes import node_message_limit
from secagg.server.rounds import Server
from secagg.study import demo_host, outputs
from secagg.study.demo_host import CLIENTS, CONFIG, MANIFEST_FILE
from secagg.study.federation import SERVER, Federation
from secagg.study.progress import Progress
from secagg.tasks.generated import generated_households
from secagg.tasks.windows import split_windows
from secagg.transport import LOOPBACK, superlink
from secagg.transport.apps import GridNetwork

_DEADLINE_SECONDS = 180


def demo(out: Path, progress: Progress) -> dict[str, Any]:
    outputs.prepare(out)
    plan, readings = Plan.make(CONFIG, CLIENTS), generated_households(CLIENTS)
    progress.say(f"{CLIENTS} clients in {plan.terms.groups} group(s), from {readings.source}")
    from secagg.study.experiment import Experiment

    experiment = Experiment(plan, readings, *split_windows(readings))
    with ExitStack() as stack:
        progress.say("Making a CA, and each party's keys, certificate and ledger")
        work = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="secagg-demo-")))
        federation = Federation.create(
            plan.terms,
            dict.fromkeys(readings.meters, 1.0),
            CONFIG.federation.holders,
            lambda name: Ledger.create(work / name, name),
            **experiment.manifest_fields(),
        )
        run = stack.enter_context(closing(federation)).run
        (work / MANIFEST_FILE).write_bytes(run.text)
        authority = Authority.create("secagg demo")
        for name in run.manifest.keys.keys() - {SERVER}:
            authority.enrol(work / name, name)
        credentials = authority.enrol(work / SERVER, SERVER, hosts=[LOOPBACK])

        progress.say("Starting Flower's SuperLink behind the mutual-TLS gateway")
        link = stack.enter_context(superlink.serve(credentials, node_message_limit(run.manifest)))
        address = f"{LOOPBACK}:{link.port}"
        progress.say(f"Connecting the key holders and the sites to {address}")
        children = [link.superlink] + [
            stack.enter_context(
                child_process(
                    f"the {role}' process",
                    demo_host.__name__,
                    [role, str(work), address],
                    work / f"{role}.log",
                )
            )
            for role in ("holders", "sites")
        ]

        def check_children() -> None:
            for child in children:
                child.check()

        network = GridNetwork(link.grid, _DEADLINE_SECONDS, check_children)
        server = Server(federation.server, run, network, experiment.initial_model)
        _await_everyone(server, check_children)
        shared = experiment.train(server, progress)
        progress.say("Verifying the ledger and training the baselines")
        return outputs.write(out, federation, experiment, shared)


def _await_everyone(server: Server, check_children: Callable[[], None]) -> None:
    end, expected = time.monotonic() + _DEADLINE_SECONDS, server.run.manifest.keys.keys() - {SERVER}
    while missing := expected - server.roster.refresh():
        check_children()
        if time.monotonic() > end:
            raise SecaggError(f"{len(missing)} nodes did not connect in {_DEADLINE_SECONDS} s")
        time.sleep(0.2)
