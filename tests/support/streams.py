"""Streams that are read on their own threads while things are done to the server."""

import contextlib
import http.client
import json
import socket
import threading
import time
import uuid
from urllib.parse import urlsplit

from tests.support.server import wait_until


class Stream:
    """One streamed `/generate` call, with each choice's tokens so far."""

    def __init__(self, url, body):
        self.rid = uuid.uuid4().hex
        self.body = body
        choices = body["sampling_params"].get("n", 1)
        self.ids = [[] for _ in range(choices)]
        self.meta = [None] * choices
        self.arrivals = []
        self.error = None
        self._hung_up = False
        self._connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=300)
        payload = json.dumps(body | {"stream": True, "rid": self.rid})
        self._connection.request("POST", "/generate", payload, {"Content-Type": "application/json"})
        self._socket = self._connection.sock
        self._thread = threading.Thread(target=self._read, daemon=True)
        self._thread.start()

    @property
    def progress(self):
        assert not self.error, self.error
        return min(map(len, self.ids))

    @property
    def routes(self):
        return [meta["route"] for meta in self.meta]

    def wait_for(self, tokens):
        wait_until(lambda: self.progress >= tokens, 120, lambda: f"{self.progress} of {tokens}")

    def join(self):
        self._thread.join()
        assert not self.error, self.error
        return self

    def hang_up(self):
        self._hung_up = True
        with contextlib.suppress(OSError):  # it may have just ended
            self._socket.shutdown(socket.SHUT_RDWR)
        self._thread.join()

    def _read(self):
        try:
            response = self._connection.getresponse()
            assert response.status == 200, response.read()
            for line in response:
                if line.startswith(b"data: [DONE]"):
                    return
                if line.startswith(b"data: "):
                    self._accept(json.loads(line[6:]))
            raise EOFError("the stream was cut short")
        except Exception as error:
            self.error = None if self._hung_up else repr(error)
        finally:
            self._connection.close()

    def _accept(self, event):
        assert "error" not in event, event
        index = event.get("index", 0)
        self.ids[index], self.meta[index] = event["output_ids"], event["meta_info"]
        self.arrivals.append(time.perf_counter())
