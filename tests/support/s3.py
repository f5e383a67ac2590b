"""A real S3 server on loopback, behind a proxy that can cut, delay and fail its replies."""

import http.client
import logging
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Proxy(ThreadingHTTPServer):
    """`fault(request)` gives None, "cut", "drop", or a (status, S3 error code) to answer with."""

    daemon_threads = True
    request_queue_size = 256

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), Forward)
        self.upstream, self.lock = upstream, threading.Lock()
        self.options = {"endpoint_url": f"http://127.0.0.1:{self.server_port}"}
        self.reset()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def reset(self):
        self.fault, self.delay = lambda request: None, 0.0
        self.requests, self.sent, self.in_flight, self.most_in_flight = [], 0, 0, 0

    def handle_error(self, request, client_address):
        """Clients hang up whenever they like."""


class Forward(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def forward(self):
        proxy = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with proxy.lock:
            proxy.requests.append(self.path)
            proxy.in_flight += 1
            proxy.most_in_flight = max(proxy.most_in_flight, proxy.in_flight)
            fault = proxy.fault(self)
        time.sleep(proxy.delay)
        with proxy.lock:
            proxy.in_flight -= 1
        self.close_connection = fault in ("cut", "drop")
        if fault == "drop":
            return
        if isinstance(fault, tuple):
            data = f"<Error><Code>{fault[1]}</Code><Message>{fault[1]}</Message></Error>".encode()
            status, headers = fault[0], [("Content-Length", len(data))]
        else:
            connection = http.client.HTTPConnection("127.0.0.1", proxy.upstream)
            connection.request(self.command, self.path, body, dict(self.headers))
            reply = connection.getresponse()
            status, headers, data = reply.status, reply.getheaders(), reply.read()
            connection.close()
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() != "connection":
                self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            with proxy.lock:
                proxy.sent += len(data)
            self.wfile.write(data[: len(data) // 2] if fault == "cut" else data)

    do_GET = do_HEAD = do_PUT = forward


def serve():
    """Yields the proxy, and a client that goes around it."""
    import boto3
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    port = server.get_host_and_port()[1]
    proxy = Proxy(port)
    yield proxy, boto3.client("s3", endpoint_url=f"http://127.0.0.1:{port}")
    proxy.shutdown()
    proxy.server_close()
    server.stop()
