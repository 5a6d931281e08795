"""The protocol on Flower's public interfaces: a node as a `ClientApp`, the server on a `Grid`."""

import time
from collections.abc import Callable, Iterable, Iterator

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid

from secagg.client.node import Node

_RECORD, _FIELD, _ACTION = "secagg", "message", "secagg"
_POLL_SECONDS = 0.05
# The message, its record dictionary and its one record.
OBJECTS_IN_A_MESSAGE = 3


def _content(data: bytes) -> RecordDict:
    return RecordDict({_RECORD: ConfigRecord({_FIELD: data})})


def _data(message: Message) -> bytes:
    """Empty for anything that is not one of our messages, which then fails to decode."""
    record = message.content.config_records.get(_RECORD) if message.has_content() else None
    data = record.get(_FIELD) if record else None
    return data if isinstance(data, bytes) else b""


def client_app(node: Node) -> ClientApp:
    app = ClientApp()

    @app.query(_ACTION)
    def answer(message: Message, context: Context) -> Message:
        return Message(_content(node.handle(_data(message), context.node_id)), reply_to=message)

    return app


class GridNetwork:
    """`while_waiting` is called between polls, and may raise to stop the run."""

    def __init__(
        self, grid: Grid, deadline: float, while_waiting: Callable[[], None] = lambda: None
    ) -> None:
        self._grid, self._deadline, self._while_waiting = grid, deadline, while_waiting

    def addresses(self) -> Iterable[int]:
        return self._grid.get_node_ids()

    def exchange(self, requests: dict[int, bytes]) -> Iterator[tuple[int, bytes]]:
        # Not `send_and_receive`: it sleeps 3 s between polls, and holds every reply at once.
        outgoing = [
            Message(_content(data), address, f"query.{_ACTION}")
            for address, data in requests.items()
        ]
        sent = self._grid.push_messages(outgoing)
        waiting = {id_: address for id_, address in zip(sent, requests, strict=True) if id_}
        end = time.monotonic() + self._deadline
        while waiting:
            for reply in self._grid.pull_messages(list(waiting)):
                address = waiting.pop(reply.metadata.reply_to_message_id, None)
                if address is not None and reply.has_content():
                    yield address, _data(reply)
            if not waiting or time.monotonic() > end:
                return
            self._while_waiting()
            time.sleep(_POLL_SECONDS)
