"""A Serve endpoint that only echoes its upload, with the same settings: what Serve itself costs."""

import logging
import os
import signal
import socket
import sys

from starlette.requests import Request
from starlette.responses import Response

from unhaze.platform.cluster import open_ray_session
from unhaze.serve.server import TUNING


async def echo_upload(request: Request) -> Response:
    return Response(await request.body())


if __name__ == "__main__":
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.update(TUNING)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with open_ray_session():
        from ray import serve

        signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # Ray's own handler prints a crash report
        logging.getLogger("ray.serve").disabled = True
        quiet = {"enable_access_log": False, "log_level": "ERROR"}
        serve.start("HeadOnly", {"host": "127.0.0.1", "port": port}, logging_config=quiet)
        serve.run(serve.deployment(echo_upload, logging_config=quiet).bind())
        print(f"Serving at http://127.0.0.1:{port}", flush=True)
        signal.pause()
