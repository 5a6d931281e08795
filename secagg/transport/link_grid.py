"""Flower's HTTP `Grid`, run from our own long-lived process."""

import io
import logging
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing

import httpx
from flwr.app import Message, RecordDict
from flwr.common.serde import run_from_proto
from flwr.proto.control_pb2 import StartRunRequest
from flwr.proto.fab_pb2 import Fab
from flwr.proto.message_pb2 import ConfirmMessageReceivedRequest, ObjectTree
from flwr.proto.runtime_pb2 import (
    AcquireTaskRequest,
    PullAppMessagesRequest,
    PullTaskInputRequest,
    SendTaskHeartbeatRequest,
)
from flwr.supercore.constant import TaskType
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.inflatable.inflatable_object import iterate_object_tree
from flwr.supercore.inflatable.inflatable_protobuf_utils import make_pull_object_fn_protobuf
from flwr.supercore.inflatable.inflatable_utils import (
    ObjectUnavailableError,
    inflate_object_from_contents,
)
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.grid import HttpGrid

from secagg.transport.apps import OBJECTS_IN_A_MESSAGE
from secagg.transport.heartbeat import Heartbeat

_log = logging.getLogger(__name__)
# SuperLink carries messages only within a run, and a run needs an app. This one has no code.
_EMPTY_APP = """
[project]
name = "secagg"
version = "1.0.0"
[tool.flwr.app]
publisher = "secagg"
[tool.flwr.app.components]
serverapp = "none:none"
clientapp = "none:none"
"""


class LinkGrid(HttpGrid):
    """Starts a Flower run and takes its server task. `wake` hears which nodes have a message."""

    def __init__(self, address: str, wake: Callable[[Iterable[int]], None]) -> None:
        super().__init__(address, insecure=True, token=_start_run(address))
        self._retry_invoker.max_tries = 3
        self._wake = wake
        # Replies that are announced but not yet whole, by the message that they answer.
        self._arriving: dict[str, tuple[ObjectTree, dict[str, bytes]]] = {}
        client = self._runtime_client
        task = client.PullTaskInput(PullTaskInputRequest())
        TaskIdentity.task_id, TaskIdentity.run_id = task.task_id, task.run.run_id
        TaskIdentity.node_id = task.context.node_id
        self.set_run(run_from_proto(task.run))
        self._heartbeat = Heartbeat(lambda: client.SendTaskHeartbeat(SendTaskHeartbeatRequest()))

    def close(self) -> None:
        self._heartbeat.close()
        super().close()

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        messages = list(messages)
        message_ids = super().push_messages(messages)
        self._wake([message.metadata.dst_node_id for message in messages])
        return message_ids

    def pull_messages(self, message_ids: Iterable[str]) -> Iterator[Message]:
        """Never waits. Flower's own would, so one node's stalled upload would stall the round."""
        wanted = set(message_ids)
        self._arriving = {id_: reply for id_, reply in self._arriving.items() if id_ in wanted}
        # SuperLink announces a reply once, and then forgets the message that it answers.
        if unannounced := wanted - self._arriving.keys():
            yield from self._listen(unannounced)
        for message_id, (tree, contents) in list(self._arriving.items()):
            try:
                message = self._assemble(tree, contents)
                if message.metadata.reply_to_message_id != message_id:
                    raise ValueError("it answers another message")
            except ObjectUnavailableError:
                continue
            except httpx.HTTPError:
                raise
            except Exception as error:
                # Any node can push objects that make Flower's parser raise, in many ways.
                _log.warning("a node's reply is malformed: %r", error)
                message = _empty_reply(message_id)
            del self._arriving[message_id]
            self._runtime_client.ConfirmMessageReceived(
                ConfirmMessageReceivedRequest(
                    node=self.node, run_id=self.run.run_id, message_object_id=tree.object_id
                )
            )
            yield message

    def _listen(self, message_ids: set[str]) -> list[Message]:
        """Note new replies. Gives an empty reply for each message that can no longer get one."""
        try:
            news = self._runtime_client.PullMessages(
                PullAppMessagesRequest(message_ids=message_ids)
            )
        except httpx.HTTPStatusError as error:
            if error.response.status_code != httpx.codes.INTERNAL_SERVER_ERROR:
                raise
            # Nodes acting together can link their replies' parts into more than it can list.
            _log.warning("SuperLink has lost up to %d replies", len(message_ids))
            return list(map(_empty_reply, message_ids))
        for reply, tree in zip(news.messages_list, news.message_object_trees, strict=True):
            self._arriving[reply.metadata.reply_to_message_id] = tree, {}
        return []

    def _assemble(self, tree: ObjectTree, contents: dict[str, bytes]) -> Message:
        object_ids = [part.object_id for part in iterate_object_tree(tree)]
        if len(object_ids) > OBJECTS_IN_A_MESSAGE:
            raise ValueError(f"it has {len(object_ids)} parts")
        pull = make_pull_object_fn_protobuf(
            self._runtime_client.PullObject, self.node, self.run.run_id
        )
        for object_id in object_ids:
            if object_id not in contents:
                contents[object_id] = pull(object_id)
        message = inflate_object_from_contents(tree.object_id, contents)
        if not isinstance(message, Message):
            raise ValueError("it is not a message")
        return message


def _empty_reply(message_id: str) -> Message:
    request = Message(RecordDict(), TaskIdentity.node_id, "query")
    request.metadata.__dict__["_message_id"] = message_id
    return Message(RecordDict(), reply_to=request)


def _start_run(address: str) -> str:
    """Gives the token of the run's server task."""
    bundle = io.BytesIO()
    with zipfile.ZipFile(bundle, "w") as archive:
        archive.writestr("pyproject.toml", _EMPTY_APP)
    with closing(ControlHttpClient(f"http://{address}")) as control:
        control.StartRun(StartRunRequest(fab=Fab(content=bundle.getvalue())))
    with closing(RuntimeHttpClient(f"http://{address}")) as runtime:
        request = AcquireTaskRequest(supported_task_types=[TaskType.SERVER_APP])
        return runtime.AcquireTask(request).token
