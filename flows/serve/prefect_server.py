"""This module is the Prefect server of `nirflow serve`: on loopback, with a password, and closed to other origins."""

import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from prefect.settings import get_current_settings

from nirflow.flows.connection import announced, password
from nirflow.flows.serve import subprocesses
from nirflow.storage.errors import UsageError


class Server:
    """This is the server's process. Its socket stays open here, so that no program takes the port during a restart."""

    def __init__(self, listener: socket.socket, url: str) -> None:
        self.listener, self.url = listener, url
        self.start()

    def start(self) -> None:
        environment = {
            "PREFECT_SERVER_API_AUTH_STRING": password(),
            "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": self.url,
            "PREFECT_SERVER_UI_API_URL": "/api",  # so that the page also works through a tunnel
            "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
            "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(get_current_settings().home / "ui"),
            "PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "15",
        }
        number = self.listener.fileno()
        self.process = subprocesses.start(__name__, str(number), environment=environment, sockets=[number])


@contextmanager
def running(port: int) -> Iterator[Server]:
    password()  # makes the Prefect home
    with announced(url := f"http://127.0.0.1:{port}"):
        try:
            listener = socket.create_server(("127.0.0.1", port))
        except OSError as error:
            raise UsageError(f"port {port} cannot be used ({error.strerror}); choose another with --port") from None
        with listener:
            server = Server(listener, url)
            try:
                yield server
            finally:
                subprocesses.stop([server.process])


def _main() -> None:
    import uvicorn
    from prefect.server.api.server import create_app

    server = uvicorn.Server(uvicorn.Config(create_app(final=True), log_level="error", timeout_graceful_shutdown=2))
    subprocesses.when_told_to_stop(lambda: setattr(server, "should_exit", True))
    server.run([socket.socket(fileno=int(sys.argv[1]))])


if __name__ == "__main__":
    _main()
