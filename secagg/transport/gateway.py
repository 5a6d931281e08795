"""The mutual-TLS gateway in front of SuperLink.

SuperLink takes no client certificates, and its Control API, which starts runs for anybody, shares
a port with the Fleet API. So the gateway passes only named Fleet calls, and tells SuperLink that
the caller's key is the one in its certificate.
"""

import asyncio
import base64
import contextlib
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import lru_cache

import aiohttp
from aiohttp import web
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.common.constant import TIMESTAMP_HEADER
from flwr.proto.fleet_pb2 import PullMessagesRequest, PushMessagesRequest
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER, FLEET_HTTP_SIGNATURE_HEADER
from flwr.supercore.inflatable.inflatable_object import iterate_object_tree
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from google.protobuf.message import DecodeError

from secagg.errors import SecaggError
from secagg.pki.authority import Credentials
from secagg.pki.tls import mutual_tls
from secagg.transport.apps import OBJECTS_IN_A_MESSAGE

_FLEET_CALLS = (
    "register-node",
    "activate-node",
    "deactivate-node",
    "send-node-heartbeat",
    "pull-messages",
    "push-messages",
    "pull-object",
    "push-object",
    "confirm-message-received",
)
_PASSED_HEADERS = ("content-type", "accept", TIMESTAMP_HEADER, FLEET_HTTP_SIGNATURE_HEADER)
# An idle node's poll is held this long, or until it has a message. Nodes time out after 30 s.
_HOLD_SECONDS = 5


class Gateway:
    """Listens from construction until `close`, in a thread of its own. Port 0 picks a free one."""

    def __init__(
        self, credentials: Credentials, superlink: str, host: str, port: int, size_limit: int
    ) -> None:
        self._superlink, self._size_limit = superlink, size_limit
        self._mail: dict[int, asyncio.Event] = defaultdict(asyncio.Event)
        self._replies_owed: Counter[str] = Counter()
        self._loop = asyncio.new_event_loop()
        try:
            self._loop.run_until_complete(self._start(credentials, host, port))
        except OSError as error:
            self._finish()
            raise SecaggError(f"the gateway cannot listen on {host}:{port}: {error}") from None
        self.port: int = self._runner.addresses[0][1]
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def wake(self, node_ids: Iterable[int]) -> None:
        """These nodes have a message."""
        for node_id in node_ids:
            self._loop.call_soon_threadsafe(lambda at=node_id: self._mail[at].set())  # type: ignore[misc]

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._finish()

    def _finish(self) -> None:
        self._loop.run_until_complete(self._runner.cleanup())
        self._loop.run_until_complete(self._upstream.close())
        self._loop.close()

    async def _start(self, credentials: Credentials, host: str, port: int) -> None:
        tls = mutual_tls(credentials, server_side=True)
        app = web.Application(client_max_size=self._size_limit + 1)
        app.router.add_route("*", "/{path:.*}", self._handle)
        # SuperLink drops idle connections after 5 s. Reusing one just then would fail a call.
        self._upstream = aiohttp.ClientSession(connector=aiohttp.TCPConnector(keepalive_timeout=2))
        self._runner = web.AppRunner(
            app, access_log=None, shutdown_timeout=0.1, auto_decompress=False
        )
        await self._runner.setup()
        await web.TCPSite(self._runner, host, port, ssl_context=tls).start()

    async def _handle(self, request: web.Request) -> web.Response:
        call = request.raw_path.removeprefix("/v1/fleet/")
        if request.method != "POST" or call not in _FLEET_CALLS:
            raise web.HTTPForbidden(text="the gateway passes only the Fleet API")
        if request.content_length is None:
            raise web.HTTPLengthRequired(text="a message must state its length")
        if request.content_length > self._size_limit:
            raise web.HTTPRequestEntityTooLarge(
                self._size_limit,
                text=f"the message has {request.content_length} bytes, and the limit is "
                f"{self._size_limit}",
            )
        tls = request.get_extra_info("ssl_object")
        if tls is None:
            raise web.HTTPBadRequest(text="the connection is closed")
        headers = {key: request.headers[key] for key in _PASSED_HEADERS if key in request.headers}
        caller = _flower_key(tls.getpeercert(binary_form=True))
        headers[FLEET_HTTP_PUBLIC_KEY_HEADER] = caller
        body = await request.read()
        try:
            if call == "pull-messages":
                response = await self._poll(body, headers)
                self._replies_owed[caller] += response.status == 200 and bool(response.body)
                return response
            if call == "push-messages":
                _check_reply(PushMessagesRequest.FromString(body))
                if self._replies_owed[caller] < 1:
                    raise web.HTTPForbidden(text="a node may reply only once to each message")
                self._replies_owed[caller] -= 1
        except DecodeError:
            raise web.HTTPBadRequest(text="the message is malformed") from None
        return await self._forward(call, body, headers)

    async def _poll(self, body: bytes, headers: dict[str, str]) -> web.Response:
        node_id = PullMessagesRequest.FromString(body).node.node_id
        response = await self._forward("pull-messages", body, headers)
        if response.status != 200 or response.body:
            return response
        # Only now is the caller known to be that node. The event stays set until it is used, so
        # a message pushed during the call above is not missed.
        mail = self._mail[node_id]
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(mail.wait(), _HOLD_SECONDS)
            mail.clear()
            if (later := await self._forward("pull-messages", body, headers)).status == 200:
                return later
        return response

    async def _forward(self, call: str, body: bytes, headers: dict[str, str]) -> web.Response:
        url = f"http://{self._superlink}/v1/fleet/{call}"
        try:
            async with self._upstream.post(url, data=body, headers=headers) as reply:
                content = await reply.read()
        except (aiohttp.ClientError, TimeoutError):
            raise web.HTTPServiceUnavailable(text="SuperLink does not answer") from None
        return web.Response(status=reply.status, body=content, content_type=reply.content_type)


@lru_cache(maxsize=4096)
def _flower_key(certificate: bytes) -> str:
    key = x509.load_der_x509_certificate(certificate).public_key()
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise web.HTTPForbidden(text="Flower needs a certificate with an elliptic-curve key")
    return base64.b64encode(public_key_to_bytes(key)).decode()


def _check_reply(push: PushMessagesRequest) -> None:
    """SuperLink authenticates the calling node, but takes a reply's sender and parts on trust."""
    if [message.metadata.src_node_id for message in push.messages_list] != [push.node.node_id]:
        raise web.HTTPForbidden(text="a node may send only its own replies, one at a time")
    parts = [p.object_id for tree in push.message_object_trees for p in iterate_object_tree(tree)]
    roots = [tree.object_id for tree in push.message_object_trees]
    if roots != [push.messages_list[0].metadata.message_id] or not (
        len(set(parts)) == len(parts) <= OBJECTS_IN_A_MESSAGE
    ):
        raise web.HTTPForbidden(text=f"a reply has at most {OBJECTS_IN_A_MESSAGE} distinct parts")
