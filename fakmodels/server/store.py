"""The chats that `previous_response_id` goes on from."""

import json
import threading
from collections import OrderedDict

from .errors import ApiError
from .spellings import Json

MAX_STORED_BYTES = 256 * 2**20
MAX_STORED_CHATS = 2**16


class Store:
    """In memory, as JSON in ASCII. The chat that was least recently used goes first. Any thread may call it."""

    def __init__(self) -> None:
        self._chats: OrderedDict[str, str] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def keep(self, response_id: str, messages: list[Json]) -> None:
        chat = json.dumps(messages)
        with self._lock:
            self._chats[response_id] = chat
            self._bytes += len(chat)
            while self._bytes > MAX_STORED_BYTES or len(self._chats) > MAX_STORED_CHATS:
                self._bytes -= len(self._chats.popitem(last=False)[1])

    def recall(self, response_id: str) -> list[Json]:
        with self._lock:
            if response_id not in self._chats:
                message = f"the response {response_id!r:.60} is not stored here, or no longer: send the whole input"
                raise ApiError(400, message, "previous_response_id", "previous_response_not_found")
            self._chats.move_to_end(response_id)
            chat = self._chats[response_id]
        messages: list[Json] = json.loads(chat)
        return messages
