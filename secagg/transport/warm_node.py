"""A long-lived node on Flower's Fleet API.

A stock SuperNode starts a process for each message and runs whatever app the server sends. This
one runs only its own `ClientApp`, and never fetches code.
"""

import contextlib
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

import httpx
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from flwr.app import Context, Message, RecordDict
from flwr.app.message import remove_content_from_message
from flwr.common.serde import message_to_proto
from flwr.proto.fleet_pb2 import (
    ActivateNodeRequest,
    DeactivateNodeRequest,
    PullMessagesRequest,
    PushMessagesRequest,
    RegisterNodeFleetRequest,
)
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.node_pb2 import Node as NodeId
from flwr.supercore.inflatable import inflatable_protobuf_utils as calls
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects, get_object_tree
from flwr.supercore.inflatable.inflatable_utils import pull_and_inflate_object_from_tree
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from secagg.client.node import Node
from secagg.errors import SecaggError
from secagg.files import read_private_key
from secagg.pki.authority import Credentials
from secagg.pki.tls import mutual_tls
from secagg.transport.apps import client_app
from secagg.transport.heartbeat import INTERVAL_SECONDS, Heartbeat


class FleetConnection:
    """One node's standing with SuperLink, through the gateway at `address`."""

    def __init__(self, credentials: Credentials, address: str) -> None:
        key = read_private_key(credentials.key, EllipticCurvePrivateKey)
        self.fleet = FleetHttpClient(
            f"https://{address}",
            verify=mutual_tls(credentials, server_side=False),
            interceptors=[NodeAuthHttpInterceptor(key, key.public_key())],
        )
        self.node = NodeId(node_id=self._activate(public_key_to_bytes(key.public_key())))
        # Signing off lets a node restart at once, but SuperLink then drops its unread reply.
        self.sign_off = True
        beat = SendNodeHeartbeatRequest(node=self.node, heartbeat_interval=INTERVAL_SECONDS)
        self._heartbeat = Heartbeat(lambda: self.fleet.SendNodeHeartbeat(beat))

    def _activate(self, public_key: bytes) -> int:
        # A node that has run before is registered already.
        with contextlib.suppress(httpx.HTTPStatusError):
            self.fleet.RegisterNode(RegisterNodeFleetRequest(public_key=public_key))
        request = ActivateNodeRequest(public_key=public_key, heartbeat_interval=INTERVAL_SECONDS)
        # One that was killed counts as active until SuperLink has missed two heartbeats.
        end = time.monotonic() + 3 * INTERVAL_SECONDS
        while True:
            try:
                return self.fleet.ActivateNode(request).node_id
            except httpx.HTTPStatusError:
                if time.monotonic() > end:
                    raise
                time.sleep(1)

    def receive(self) -> Message | None:
        """The gateway holds this call for a few seconds if there is nothing to receive."""
        pulled = self.fleet.PullMessages(PullMessagesRequest(node=self.node))
        if not pulled.messages_list:
            return None
        metadata = pulled.messages_list[0].metadata
        message = pull_and_inflate_object_from_tree(
            pulled.message_object_trees[0],
            calls.make_pull_object_fn_protobuf(self.fleet.PullObject, self.node, metadata.run_id),
            calls.make_confirm_message_received_fn_protobuf(
                self.fleet.ConfirmMessageReceived, self.node, metadata.run_id
            ),
            return_type=Message,
            initial_backoff=0.05,
        )
        message.metadata.__dict__["_message_id"] = metadata.message_id
        return message

    def send(self, reply: Message) -> None:
        reply.metadata.__dict__["_message_id"] = reply.object_id
        pushed = self.fleet.PushMessages(
            PushMessagesRequest(
                node=self.node,
                messages_list=[message_to_proto(remove_content_from_message(reply))],
                message_object_trees=[get_object_tree(reply)],
            )
        )
        push = calls.make_push_object_fn_protobuf(
            self.fleet.PushObject, self.node, reply.metadata.run_id, pushed.session_id
        )
        for object_id, part in get_all_nested_objects(reply).items():
            if object_id in pushed.objects_to_push:
                push(object_id, part.deflate())

    def close(self) -> None:
        self._heartbeat.close()
        if self.sign_off:
            with contextlib.suppress(httpx.HTTPError):
                self.fleet.DeactivateNode(DeactivateNodeRequest(node_id=self.node.node_id))
        self.fleet.close()


def run_node(node: Node, credentials: Credentials, address: str, stop: threading.Event) -> None:
    """Answer the server until the run is closed, or `stop` is set."""
    app = client_app(node)
    try:
        with contextlib.closing(FleetConnection(credentials, address)) as connection:
            context = Context(0, connection.node.node_id, {}, RecordDict(), {})
            while not (node.finished or stop.is_set()):
                if message := connection.receive():
                    connection.send(app(message, context))
            connection.sign_off = not node.finished
    except httpx.HTTPStatusError as error:
        raise SecaggError(f"{address} refuses {node.name!r}: {error.response.text!r}") from None
    except httpx.HTTPError as error:
        raise SecaggError(f"{node.name!r} cannot reach {address}: {error}") from None


def run_nodes(nodes: Sequence[tuple[Node, Credentials]], address: str) -> None:
    """Host several nodes in this process, each with its own certificate and ledger."""
    stop = threading.Event()
    with ThreadPoolExecutor(len(nodes)) as pool:
        try:
            running = [pool.submit(run_node, *pair, address, stop) for pair in nodes]
            for ended in as_completed(running):
                ended.result()
        finally:
            stop.set()
