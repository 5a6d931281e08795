"""A Flower `Grid` whose nodes are `ClientApp`s in this process."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.serverapp import Grid
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

_RUN_ID = 1


class InProcessGrid(Grid):
    """A node runs when its reply is pulled, so only one reply is in memory at a time."""

    def __init__(self, apps: Sequence[ClientApp]) -> None:
        TaskIdentity.run_id, TaskIdentity.node_id = _RUN_ID, SUPERLINK_NODE_ID
        TaskIdentity.task_id = 1
        self._run = Run.create_empty(_RUN_ID)
        self._nodes = {
            node_id: (app, Context(_RUN_ID, node_id, {}, RecordDict(), {}))
            for node_id, app in enumerate(apps, SUPERLINK_NODE_ID + 1)
        }
        self._queued: dict[str, Message] = {}
        self._ids = map(str, itertools.count(1))

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> Iterable[int]:
        return list(self._nodes)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        pushed = {next(self._ids): message for message in messages}
        for message_id, message in pushed.items():
            message.metadata.__dict__["_message_id"] = message_id
        self._queued |= pushed
        return list(pushed)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterator[Message]:
        for message_id in message_ids:
            message = self._queued.pop(message_id)
            app, context = self._nodes[message.metadata.dst_node_id]
            yield app(message, context)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        return list(self.pull_messages(self.push_messages(messages)))
