"""The server's end of the network: a stock SuperLink on loopback, behind the gateway."""

import socket
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

from secagg.errors import SecaggError
from secagg.pki.authority import Credentials
from secagg.processes import Child, child_process
from secagg.transport import LOOPBACK
from secagg.transport.gateway import Gateway
from secagg.transport.link_grid import LinkGrid

_START_SECONDS = 120


@dataclass(frozen=True)
class Link:
    grid: LinkGrid
    superlink: Child
    # Where nodes connect.
    port: int


@contextmanager
def serve(
    credentials: Credentials, size_limit: int, host: str = LOOPBACK, port: int = 0
) -> Iterator[Link]:
    with socket.create_server((LOOPBACK, 0)) as probe:
        inner_port = probe.getsockname()[1]
    address = f"{LOOPBACK}:{inner_port}"
    # With process isolation and no executor started, SuperLink never runs an app's code.
    options = ["--insecure", "--isolation=process", f"--host={LOOPBACK}", f"--port={inner_port}"]
    home: Path = credentials.home
    env = {"FLWR_HOME": str(home / "flwr"), "FLWR_LOG_LEVEL": "WARNING"}
    module = "secagg.transport.superlink_main"
    with child_process("SuperLink", module, options, home / "superlink.log", env) as superlink:
        _await_start(superlink, inner_port)
        with closing(Gateway(credentials, address, host, port, size_limit)) as gateway:
            try:
                with closing(LinkGrid(address, gateway.wake)) as grid:
                    yield Link(grid, superlink, gateway.port)
            except httpx.HTTPError as error:
                superlink.check()
                raise SecaggError(f"a call to SuperLink failed: {error}") from error


def _await_start(superlink: Child, port: int) -> None:
    end = time.monotonic() + _START_SECONDS
    while time.monotonic() < end:
        superlink.check()
        try:
            socket.create_connection((LOOPBACK, port)).close()
        except ConnectionError:
            time.sleep(0.05)
        else:
            return
    raise SecaggError(f"SuperLink did not start within {_START_SECONDS} s")
