"""An HTTP proxy that injects faults between a client and a real S3 server."""

import http.client
import socket
import struct
import threading
from collections import Counter
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class FaultInjectingHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # answers `Expect: 100-continue`

    def forward_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = self.command, self.path
        self.server.attempt_counts[request] += 1
        self.server.requests.append((*request, self.headers, body))
        fault = self.server.select_fault(*request, self.server.attempt_counts[request])
        if fault == "reset":
            self.reset_connection()
        elif isinstance(fault, bytes):
            self.send_reply(200, [("Content-Length", len(fault))], fault)
        elif isinstance(fault, tuple):
            status, code = fault
            content = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
            self.send_reply(status, [("Content-Length", len(content))], content)
        else:
            with closing(http.client.HTTPConnection(self.server.upstream)) as upstream:
                upstream.request(self.command, self.path, body, self.headers)
                response = upstream.getresponse()
                content = response.read()
            if fault == "lose response":
                self.reset_connection()
            else:
                sent_content = content[: len(content) // 2] if fault == "truncate" else content
                self.send_reply(response.status, response.getheaders(), sent_content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward_request

    def reset_connection(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.connection.close()

    def send_reply(self, status, headers, content):
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("transfer-encoding", "connection"):
                self.send_header(name, value)
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(content)

    def handle(self):
        with suppress(ConnectionError):  # tests kill the clients
            self.handle_one_request()

    def log_message(self, *_):
        pass


@contextmanager
def run_fault_proxy(endpoint):
    """Yield the server, whose `requests` lists the method, path, headers and body of each request.

    Set its `select_fault(method, path, attempt_count)` to return `None`, "reset", "truncate",
    "lose response", `(status, S3 error code)`, or the body of a response with status 200.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), FaultInjectingHandler) as server:
        server.socket.listen(128)
        server.upstream = endpoint.removeprefix("http://")
        server.attempt_counts, server.requests = Counter(), []
        server.select_fault = lambda *_: None
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        try:
            yield server
        finally:
            server.shutdown()
