"""A real SuperLink behind the real gateway, on loopback."""

import ssl
import threading
import time
from contextlib import closing, contextmanager

import httpx
import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.common.serde import message_to_proto
from flwr.proto.fleet_pb2 import PullMessagesRequest, PushMessagesRequest
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.supercore.inflatable.inflatable_object import get_object_tree
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor
from support import NO_CAP, World

from secagg.audit.verifier import verify
from secagg.client.node import Node
from secagg.errors import SecaggError
from secagg.files import read_private_key
from secagg.ledger.store import Ledger
from secagg.pki.authority import Authority
from secagg.pki.tls import mutual_tls
from secagg.server.rounds import Server
from secagg.study.federation import agreeing_policy
from secagg.transport import LOOPBACK, superlink
from secagg.transport.apps import GridNetwork
from secagg.transport.warm_node import FleetConnection, run_node

LIMIT = 100_000


class Deployment:
    def __init__(self, home, authority, link):
        self.home, self.authority, self.grid = home, authority, link.grid
        self.address, self._enrolled = f"{LOOPBACK}:{link.port}", {}

    def credentials(self, name):
        if name not in self._enrolled:
            self._enrolled[name] = self.authority.enrol(self.home / name, name)
        return self._enrolled[name]

    def tls(self, name="alice"):
        return mutual_tls(self.credentials(name), server_side=False)

    def connect(self, name):
        return closing(FleetConnection(self.credentials(name), self.address))

    def post(self, path, tls=None, **options):
        with httpx.Client(verify=tls or self.tls()) as client:
            target = {"target": path.encode()}
            return client.post(f"https://{self.address}", extensions=target, **options)

    @contextmanager
    def running(self, node):
        stop = threading.Event()
        arguments = (node, self.credentials(node.name), self.address, stop)
        thread = threading.Thread(target=run_node, args=arguments)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    home, authority = tmp_path_factory.mktemp("pki"), Authority.create("test")
    with superlink.serve(authority.enrol(home / "server", "server", [LOOPBACK]), LIMIT) as link:
        yield Deployment(home, authority, link)


def trusting(net):
    return ssl.create_default_context(cafile=net.credentials("alice").authority)


def test_a_certificate_from_the_ca_is_admitted_over_tls_13(net):
    with net.connect("alice") as alice:
        assert alice.node.node_id in net.grid.get_node_ids()


def test_a_missing_certificate_is_refused(net):
    with pytest.raises(httpx.TransportError):
        net.post("/v1/fleet/pull-messages", trusting(net))


def test_a_foreign_ca_is_refused_at_both_ends(net, tmp_path):
    stranger, tls = Authority.create("test").enrol(tmp_path, "alice"), trusting(net)
    tls.load_cert_chain(stranger.certificate, stranger.key)
    with pytest.raises(httpx.TransportError):
        net.post("/v1/fleet/pull-messages", tls)
    with pytest.raises(SecaggError, match="CERTIFICATE_VERIFY_FAILED"):
        run_node(World(np.ones((3, 1))).sites[0], stranger, net.address, threading.Event())


def test_the_servers_certificate_is_not_a_nodes(net):
    tls = trusting(net)
    tls.load_cert_chain(net.home / "server" / "tls.crt", net.home / "server" / "tls.key")
    with pytest.raises(httpx.TransportError):
        net.post("/v1/fleet/pull-messages", tls)


def test_tls_12_is_refused(net):
    tls = net.tls()
    assert net.post("/", tls).status_code == 403
    tls.minimum_version = tls.maximum_version = ssl.TLSVersion.TLSv1_2
    with pytest.raises(httpx.ConnectError):
        net.post("/", tls)


@pytest.mark.parametrize(
    "path",
    [
        "/v1/control/start-run",
        "/v1/control/list-runs",
        "/v1/runtime/acquire-task",
        "/v1/fleet/../control/start-run",
        "/v1/fleet/%2e%2e/control/start-run",
        "/v1/fleet/pull-messages/../../control/list-runs",
        "/v1/fleet/get-fab",
        "/docs",
    ],
)
def test_only_the_fleet_api_passes(net, path):
    response = net.post(path)
    assert (response.status_code, response.text) == (403, "the gateway passes only the Fleet API")


def test_another_nodes_identity_is_refused(net):
    with net.connect("alice") as alice, net.connect("mallory") as mallory:
        beat = SendNodeHeartbeatRequest(node=alice.node, heartbeat_interval=10)
        assert alice.fleet.SendNodeHeartbeat(beat).success
        with pytest.raises(httpx.HTTPStatusError, match="401"):
            mallory.fleet.PullMessages(PullMessagesRequest(node=alice.node))

        # Headers that Alice really signed are no use behind Mallory's certificate.
        key = read_private_key(net.credentials("alice").key, EllipticCurvePrivateKey)
        as_alice = [NodeAuthHttpInterceptor(key, key.public_key())]
        url = f"https://{net.address}"
        with (
            closing(
                FleetHttpClient(url, verify=net.tls("mallory"), interceptors=as_alice)
            ) as fleet,
            pytest.raises(httpx.HTTPStatusError, match="401"),
        ):
            fleet.SendNodeHeartbeat(beat)

        forged = PushMessagesRequest(node=mallory.node)
        forged.messages_list.add().metadata.src_node_id = alice.node.node_id
        with pytest.raises(httpx.HTTPStatusError, match="403"):
            mallory.fleet.PushMessages(forged)


def test_a_message_over_the_limit_is_refused_and_the_limit_named(net):
    response = net.post("/v1/fleet/push-object", content=bytes(LIMIT + 1))
    assert response.status_code == 413 and f"limit is {LIMIT}" in response.text
    assert net.post("/v1/fleet/push-object", content=iter([b"x"])).status_code == 411
    assert net.post("/v1/fleet/pull-messages", content=b"\xff").status_code == 400


@pytest.mark.parametrize("fault", ["stalls", "sends another record", "sends many parts"])
def test_one_nodes_broken_reply_does_not_hold_up_the_others(net, fault):
    refusals = []

    def misbehave(connection):
        while not (message := connection.receive()):
            pass
        records = {str(i): ConfigRecord({"x": i}) for i in range(3 if "many" in fault else 1)}
        if fault != "stalls":
            for _ in range(2):
                try:
                    connection.send(Message(RecordDict(records), reply_to=message))
                except httpx.HTTPStatusError as error:
                    refusals.append(error.response.text)
            return
        reply = Message(RecordDict(), reply_to=message)
        reply.metadata.__dict__["_message_id"] = reply.object_id
        connection.fleet.PushMessages(
            PushMessagesRequest(
                node=connection.node,
                messages_list=[message_to_proto(reply)],
                message_object_trees=[get_object_tree(reply)],
            )
        )

    world = World(np.ones((3, 1)))
    with net.connect("mallory") as mallory, net.running(world.sites[0]):
        while len(net.grid.get_node_ids()) < 2:
            time.sleep(0.05)
        thread = threading.Thread(target=misbehave, args=(mallory,))
        thread.start()
        server = Server(world.federation.server, world.run, GridNetwork(net.grid, 3), world.model)
        assert server.roster.refresh() == {"c0"}
        thread.join()
    if fault != "stalls":
        assert ("distinct parts" if "many" in fault else "only once") in refusals[-1]


def test_a_run_over_mutual_tls_with_a_node_that_restarts(net, tmp_path):
    world = World(np.full((3, 2), 0.25), holders=3, home=tmp_path)
    server = Server(world.federation.server, world.run, GridNetwork(net.grid, 60), world.model)

    def await_nodes(count):
        while len(server.roster.refresh()) != count:
            time.sleep(0.05)

    a, b, c, d, e = map(net.running, [*world.holders, *world.sites[1:]])
    with a, b, c, d, e:
        with net.running(world.sites[0]):
            await_nodes(6)
            server.run_round()
        training = agreeing_policy(world.run, NO_CAP), world.trainers[0]
        with net.running(Node(Ledger.open(tmp_path / "c0"), world.run, training)):
            while len(net.grid.get_node_ids()) < 6:
                time.sleep(0.05)
            server.run_round()
            server.close()
    assert server.model == pytest.approx([0.5, 0.5], abs=1e-6)
    assert verify(server.ledger.lines(), world.run.hash).answered["c0"] == 2
    assert all(holder.finished for holder in world.holders)


def test_a_killed_node_rejoins_with_the_same_certificate(net):
    killed = FleetConnection(net.credentials("bob"), net.address)
    killed.sign_off = False
    killed.close()
    with net.connect("bob") as restarted:
        assert restarted.node == killed.node
        assert restarted.node.node_id in net.grid.get_node_ids()
