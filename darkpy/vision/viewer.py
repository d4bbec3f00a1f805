"""Serve drawn frames and results over HTTP, in the formats of Darknet's two ports.

The detector only leaves each frame where viewers can find it. Drawing, encoding and sending
happen in each viewer's own thread, so one that stalls or leaves costs the detector nothing.
"""

import contextlib
import functools
import io
import ipaddress
import itertools
import select
import socket
import socketserver
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler
from typing import Any, Literal
from urllib.parse import urlsplit

from PIL import Image

from darkpy.errors import DarkpyError
from darkpy.formats.files import reason

LOOPBACK = "127.0.0.1"
MOST_VIEWERS = 32
PATIENCE = 10  # seconds for which a viewer may take nothing before it is dropped
FAREWELL = 0.3  # seconds that viewers get, at the end, to take what is left
SHORTEST_PAUSE = 1 / 30  # seconds between one viewer's pictures
SOCKET_BYTES = 1 << 17  # few, so that a slow viewer is given new frames, not a queue of old ones
LULL = 0.5  # seconds
KEPT_ENTRIES = 256  # of JSON, for a viewer that is behind
PART = b"--mjpegstream\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%b\r\n"
PAGE = b"""<!doctype html>
<html lang="en"><meta charset="utf-8"><title>darkpy</title>
<meta name="viewport" content="width=device-width"><link rel="icon" href="data:,">
<body style="margin:0; background:#111; color:#eee">
<img src="stream" alt="Waiting for frames" style="display:block; width:100vw; height:100vh;
object-fit:contain">
</html>"""

type Route = Literal["page", "pictures", "results"]


class Channel:
    """The latest items of one kind. Each is a function that makes the bytes when they are sent."""

    def __init__(self, kept: int) -> None:
        self._items: deque[Callable[[], bytes]] = deque(maxlen=kept)
        self._count, self._closed = 0, False
        self._changed = threading.Condition()

    def publish(self, make: Callable[[], bytes]) -> None:
        with self._changed:
            self._items.append(functools.cache(make))
            self._count += 1
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def follow(self) -> Iterator[bytes | None]:
        """From the latest item on, with None for each `LULL` in which there is no new one.

        A reader that falls behind misses those that are no longer kept.
        """
        return self._after(max(0, self._count - 1))

    def _after(self, taken: int) -> Iterator[bytes | None]:
        while True:
            with self._changed:
                if taken == self._count and not self._closed:
                    self._changed.wait(LULL)
                behind = min(self._count - taken, len(self._items))
                if not behind and self._closed:
                    return
                make = self._items[-behind] if behind else None
                taken = self._count - max(0, behind - 1)
            yield make() if make else None


class Viewer:
    def __init__(self) -> None:
        self.pictures, self.results = Channel(1), Channel(KEPT_ENTRIES)
        self._servers: list[_Server] = []

    def listen(self, route: Route, port: int = 0, host: str = LOOPBACK) -> str:
        """Returns the address. Port 0 is any that is free."""
        try:
            server = _Server(self, route, host, port)
        except (OSError, OverflowError, TypeError) as problem:
            raise DarkpyError(
                f"cannot serve on {host}, port {port}: {reason(problem)}; choose another"
            ) from None
        self._servers.append(server)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        return f"http://{f'[{host}]' if ':' in host else host}:{server.server_address[1]}/"

    def show(self, draw: Callable[[], Image.Image]) -> None:
        """`draw` is called only if somebody is watching."""

        def encode() -> bytes:
            draw().save(file := io.BytesIO(), "JPEG", quality=80)
            return file.getvalue()

        self.pictures.publish(encode)

    def close(self) -> None:
        self.pictures.close()
        self.results.close()
        deadline = time.monotonic() + FAREWELL
        for server in self._servers:
            server.shutdown()
            while server.is_being_read() and time.monotonic() < deadline:
                time.sleep(0.005)
            for connection in server.connections.copy():
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
            server.server_close()


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    allow_reuse_address = hasattr(socket, "AF_UNIX")  # on Windows it would share a port in use

    def __init__(self, viewer: Viewer, route: Route, host: str, port: int) -> None:
        self.viewer, self.route, self.host = viewer, route, host
        self.connections: set[socket.socket] = set()
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Handler)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        self.connections.add(request)
        request.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SOCKET_BYTES)
        return len(self.connections) <= MOST_VIEWERS

    def close_request(self, request: Any) -> None:
        self.connections.discard(request)
        super().close_request(request)

    def is_being_read(self) -> bool:
        """Whether some viewer is connected, and has not stalled."""
        try:
            return bool(self.connections and select.select([], [*self.connections], [], 0.03)[1])
        except OSError, ValueError:  # one has just been closed, so ask again
            return True

    def answers_to(self, host_header: str) -> bool:
        """A web page could else reach loopback, by pointing a name of its own at it."""
        if not ipaddress.ip_address(self.socket.getsockname()[0]).is_loopback:
            return True
        try:
            name = urlsplit(f"//{host_header}").hostname or "localhost"
            return name in ("localhost", self.host) or bool(ipaddress.ip_address(name))
        except ValueError:
            return False


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = PATIENCE

    def log_message(self, *_: object) -> None:
        pass

    def handle(self) -> None:
        with contextlib.suppress(OSError, DarkpyError):  # the viewer left, or nothing can be drawn
            if self.server.route == "page" or self._speaks_http():
                super().handle()
            else:  # Darknet's ports answer whatever connects, and some of its clients rely on that
                self.request_version, self.requestline = "HTTP/1.0", ""
                self._send(self.server.route)

    def _speaks_http(self) -> bool:
        if not select.select([self.connection], [], [], 0.5)[0]:
            return False
        return b" HTTP/1." in self.rfile.peek() or self.rfile.peek().startswith(b"GET /")  # type: ignore[attr-defined]

    def do_GET(self) -> None:
        route = self.server.route
        if not self.server.answers_to(self.headers.get("Host", "")):
            self.send_error(403, "Use the address that darkpy printed")
        elif route != "page" or self.path.partition("?")[0] == "/":
            self._send(route)
        elif self.path.partition("?")[0] == "/stream":
            self._send("pictures")
        else:
            self.send_error(404)

    def _send(self, route: Route) -> None:
        if route == "page":
            self._begin("text/html; charset=utf-8")
            self.wfile.write(PAGE)
        elif route == "results":
            self._send_results()
        else:
            self._send_pictures()

    def _send_results(self) -> None:
        entries = filter(None, self._until_gone(self.server.viewer.results.follow()))
        self._begin("application/json")
        self.wfile.write(b"[\n")
        for index, entry in enumerate(entries):
            self.wfile.write(b", \n" * bool(index) + entry)
        self.wfile.write(b"\n]")

    def _send_pictures(self) -> None:
        """Browsers show a picture only once the next has begun, so a lull repeats the last."""
        pictures = self._until_gone(self.server.viewer.pictures.follow())
        self._begin("multipart/x-mixed-replace; boundary=mjpegstream")
        for before, now in itertools.pairwise(itertools.chain([None], pictures)):
            if jpeg := now or before:
                self.wfile.write(PART % (len(jpeg), jpeg))
                time.sleep(SHORTEST_PAUSE)

    def _until_gone(self, items: Iterator[bytes | None]) -> Iterator[bytes | None]:
        """During a lull, no failed write can show that the viewer has left."""
        for item in items:
            readable = item is None and select.select([self.connection], [], [], 0)[0]
            if readable and not self.connection.recv(4096):
                return
            yield item

    def _begin(self, content_type: str) -> None:
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.send_header("Cache-Control", "no-cache, private")
        self.send_header("Connection", "close")
        self.end_headers()
