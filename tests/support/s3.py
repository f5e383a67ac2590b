"""A real S3 server on loopback, behind a proxy that can cut, delay and fail its replies."""

import http.client
import logging

from support.servers import Server


class Proxy(Server):
    def __init__(self, upstream):
        super().__init__()
        self.upstream, self.options = upstream, {"endpoint_url": self.address}

    def answer(self, request):
        connection = http.client.HTTPConnection("127.0.0.1", self.upstream)
        connection.request(request.command, request.path, request.body, dict(request.headers))
        reply = connection.getresponse()
        headers = {name: value for name, value in reply.getheaders() if name.lower() != "connection"}
        data = reply.read()
        connection.close()
        return reply.status, headers, data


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
    proxy.close()
    server.stop()
