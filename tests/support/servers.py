"""HTTP servers on loopback that count what they send, and can cut, delay and fail their replies."""

import hashlib
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, unquote


class Server(ThreadingHTTPServer):
    """`fault(request)` gives None, "cut", "drop", or (status, error code) or (status, error code, headers).

    A subclass has `answer(request)`, which gives the status, the headers and the body.
    """

    daemon_threads = True
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Request)
        self.lock, self.address = threading.Lock(), f"http://127.0.0.1:{self.server_port}"
        self.reset()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def reset(self):
        self.fault, self.delay = lambda request: None, 0.0
        self.requests, self.sent, self.in_flight, self.most_in_flight = [], 0, 0, 0

    def close(self):
        self.shutdown()
        self.server_close()

    __exit__ = lambda self, *_: self.close()  # noqa: E731

    def error(self, status, code, headers=None):
        return status, headers or {}, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()

    def handle_error(self, request, client_address):
        """Clients hang up whenever they like."""


class Request(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def respond(self):
        server, (route, _, query) = self.server, self.path.partition("?")
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.route, self.query = route, dict(parse_qsl(query))
        with server.lock:
            server.requests.append(self.path)
            server.in_flight += 1
            server.most_in_flight = max(server.most_in_flight, server.in_flight)
            fault = server.fault(self)
        time.sleep(server.delay)
        with server.lock:
            server.in_flight -= 1
        self.close_connection = fault in ("cut", "drop")
        if fault == "drop":
            return
        status, headers, data = server.error(*fault) if isinstance(fault, tuple) else server.answer(self)
        self.send_response_only(status)
        for name, value in {"Content-Length": len(data), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            with server.lock:
                server.sent += len(data)
            self.wfile.write(data[: len(data) // 2] if fault == "cut" else data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = respond


def digest(data):
    return hashlib.sha1(data).hexdigest()


def ranged(data, asked, headers):
    """The reply to a request with this Range header, or with none."""
    if not (match := re.fullmatch(r"bytes=(\d+)-(\d*)", asked or "")):
        return 200, headers, data
    start, stop = int(match[1]), min(len(data), int(match[2] or len(data)) + 1)
    if start >= len(data):
        return 416, {"Content-Range": f"bytes */{len(data)}"}, b""
    return 206, {**headers, "Content-Range": f"bytes {start}-{stop - 1}/{len(data)}"}, data[start:stop]


def level(keys, prefix, delimiter="/"):
    """The keys with this prefix that end before the next delimiter, and the others up to it."""
    parts = [(key, key[len(prefix) :].partition(delimiter or "\0")) for key in sorted(keys) if key.startswith(prefix)]
    folders = {prefix + name + found for _, (name, found, _) in parts if found}
    return [key for key, (_, found, _) in parts if not found], sorted(folders)


class Web(Server):
    """Serves `files`, with index pages like Apache's."""

    def __init__(self):
        super().__init__()
        self.files, self.ranges = {}, True

    def answer(self, request):
        path = unquote(request.route)[1:]
        if (data := self.files.get(path)) is not None:
            return ranged(data, self.ranges and request.headers["Range"], {"ETag": f'"{digest(data)}"'})
        folder, present = path.rstrip("/") + "/", [name for name, data in self.files.items() if data is not None]
        if not (names := [quote(key[len(folder) :]) for keys in level(present, folder) for key in keys]):
            return 404, {}, b""
        if path != folder:
            return 301, {"Location": request.path.replace(request.route, f"{request.route}/", 1)}, b""
        links = ["?C=N;O=D", "../", "/", "#top", "mailto:someone", *names]
        return 200, {"Content-Type": "text/html"}, "\n".join(f'<a href="{each}">.</a>' for each in links).encode()
