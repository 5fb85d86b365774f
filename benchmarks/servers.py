"""Starts a server on loopback, for the tests and the benchmarks of `tfkiln serve`."""

import http.client
import json
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress

TFKILN_SERVE = (sys.executable, "-m", "tfkiln", "serve")


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in sockets]
    for each in sockets:
        each.close()
    return ports


class Server:
    def __init__(self, *flags, program=TFKILN_SERVE, **options):
        self.grpc_port, self.rest_port = free_ports(2)
        self._log = tempfile.NamedTemporaryFile("w+")  # noqa: SIM115
        ports = f"--port={self.grpc_port}", f"--rest_api_port={self.rest_port}"
        self.process = subprocess.Popen([*program, *ports, *map(str, flags)], stderr=self._log, **options)

    def __enter__(self):
        try:
            self.wait_until(lambda: self.request("/health"), seconds=300)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    @property
    def log(self):
        with open(self._log.name) as file:  # noqa: PTH123
            return file.read()

    def wait_until(self, holds, seconds=120):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and self.process.poll() is None:
            with suppress(ConnectionError):
                if holds():
                    return
            time.sleep(0.05)
        raise TimeoutError(self.log)

    def request(self, path, body=None, headers=None):
        """The status and the body, decoded if it is JSON. A request that has a body is a POST."""
        connection = http.client.HTTPConnection("127.0.0.1", self.rest_port, timeout=120)
        try:
            data = json.dumps(body) if isinstance(body, dict) else body
            connection.request("GET" if body is None else "POST", path, data, headers or {})
            response = connection.getresponse()
            text = response.read().decode()
            return response.status, json.loads(text) if "json" in response.getheader("Content-Type") else text
        finally:
            connection.close()
