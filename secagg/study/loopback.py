"""A real deployment on loopback: a CA, SuperLink, the gateway, and processes for the nodes."""

import pickle
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from secagg.errors import SecaggError
from secagg.pki.authority import Authority
from secagg.privacy.budget import Budget
from secagg.processes import child_process
from secagg.protocol.manifest import Run
from secagg.protocol.sizes import node_message_limit
from secagg.server.network import Roster
from secagg.study import host
from secagg.study.federation import SERVER
from secagg.study.host import home
from secagg.study.progress import Progress
from secagg.tasks.readings import Readings
from secagg.transport import LOOPBACK, superlink
from secagg.transport.apps import GridNetwork

__all__ = ["deploy", "home"]
_DEADLINE_SECONDS = 600


@contextmanager
def deploy(
    work: Path, run: Run, clients: Mapping[str, Readings], budget: Budget, progress: Progress
) -> Iterator[tuple[GridNetwork, Callable[[Roster], None]]]:
    """Gives the network, and a function that waits until every node is on it."""
    progress.say("Making a CA, and each party's certificate")
    (work / host.MANIFEST_FILE).write_bytes(run.text)
    (work / host.SITES_FILE).write_bytes(pickle.dumps((clients, budget)))
    authority, nodes = Authority.create("secagg loopback"), run.manifest.keys.keys() - {SERVER}
    for name in nodes:
        authority.enrol(home(work, name), home(work, name).name)
    credentials = authority.enrol(home(work, SERVER), SERVER, hosts=[LOOPBACK])

    with ExitStack() as stack:
        progress.say("Starting Flower's SuperLink behind the mutual-TLS gateway")
        link = stack.enter_context(superlink.serve(credentials, node_message_limit(run.manifest)))
        address, children = f"{LOOPBACK}:{link.port}", [link.superlink]
        progress.say(f"Connecting the key holders and the sites to {address}")
        for role in ("holders", "sites"):
            arguments, log = [role, str(work), address], work / f"{role}.log"
            child = child_process(f"the {role}' process", host.__name__, arguments, log)
            children.append(stack.enter_context(child))

        def check_children() -> None:
            for child in children:
                child.check()

        def await_nodes(roster: Roster) -> None:
            end = time.monotonic() + _DEADLINE_SECONDS
            while missing := nodes - roster.refresh():
                check_children()
                if time.monotonic() > end:
                    raise SecaggError(
                        f"{len(missing)} nodes did not connect in {_DEADLINE_SECONDS} s"
                    )
                time.sleep(0.2)

        yield GridNetwork(link.grid, _DEADLINE_SECONDS, check_children), await_nodes
