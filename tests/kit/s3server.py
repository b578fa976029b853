"""moto's S3 server on loopback, with a delay, counters and scripted failures in front of it."""

import io
import json
import logging
import os
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import contextmanager, nullcontext

KEYS = {"AWS_ACCESS_KEY_ID": "testing", "AWS_SECRET_ACCESS_KEY": "testing", "AWS_DEFAULT_REGION": "us-east-1"}
NO_METADATA_SERVICE = {"AWS_EC2_METADATA_DISABLED": "true"}


class Server:
    def __init__(self, endpoint):
        self.endpoint = endpoint
        self.environment = KEYS | NO_METADATA_SERVICE | {"AWS_ENDPOINT_URL": endpoint}

    def control(self, **settings):
        """Set `delay`, or `fail` as [method, part of a path, status or "drop", times]. Gives and resets counts."""
        request = urllib.request.Request(f"{self.endpoint}/_control", json.dumps(settings).encode())
        with urllib.request.urlopen(request) as response:
            return json.load(response)


@contextmanager
def running():
    with subprocess.Popen([sys.executable, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield Server(f"http://127.0.0.1:{int(process.stdout.readline())}")
        finally:
            process.kill()


class Front:
    def __init__(self, app):
        self.app, self.settings, self.lock = app, {}, threading.Lock()
        self.counts = self.no_counts()

    @staticmethod
    def no_counts():
        return {"requests": 0, "sent": 0, "received": 0, "failed": 0, "most_at_once": 0, "now": 0}

    def __call__(self, environ, start_response):
        from werkzeug.wrappers import Request, Response

        body = environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or -("wsgi.input_terminated" in environ)))
        request = Request(environ | {"wsgi.input": io.BytesIO(body), "wsgi.input_terminated": True})
        if len(body) < (request.content_length or 0):  # its sender was killed
            return Response("<Error><Code>IncompleteBody</Code></Error>", 400)(environ, start_response)
        if request.path == "/_control":
            counts, self.counts, self.settings = self.counts, self.no_counts(), json.loads(body)
            return Response(json.dumps(counts))(environ, start_response)
        counts = self.counts
        counts["requests"] += 1
        counts["now"] += 1
        counts["most_at_once"] = max(counts["most_at_once"], counts["now"])
        try:
            time.sleep(self.settings.get("delay", 0))
            response = self.respond(request, counts)
        finally:
            counts["now"] -= 1
        counts["received"] += request.content_length or 0
        counts["sent"] += len(response.get_data()) if request.method == "GET" else 0
        return response(environ, start_response)

    def respond(self, request, counts):
        from werkzeug.wrappers import Response

        method, part, status, times = self.settings.get("fail") or (None, "", 0, 0)
        failing = request.method == method and part in request.path and counts["failed"] < times
        counts["failed"] += failing
        if failing and status != "drop":
            code = {403: "AccessDenied", 500: "InternalError", 503: "ServiceUnavailable"}[status]
            return Response(f"<Error><Code>{code}</Code><Message>{code}</Message></Error>", status)
        with (
            nullcontext() if request.method in ("GET", "HEAD") else self.lock
        ):  # as in S3, a condition and its write are one step
            response = Response.from_app(self.app, request.environ, buffered=True)
        if failing:  # the request took effect, but its answer is lost
            request.environ["werkzeug.socket"].shutdown(2)
        return response


if __name__ == "__main__":
    from moto.moto_server.werkzeug_app import create_backend_app
    from moto.s3.models import FakeKey
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
    os.environ["MOTO_S3_DEFAULT_KEY_BUFFER_SIZE"] = str(2**40)
    # moto would copy a whole object to serve any range of it.
    FakeKey.value = FakeKey.value.getter(lambda key: key._value_buffer._file.getvalue())
    server = make_server("127.0.0.1", 0, Front(create_backend_app("s3")), threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.port, flush=True)
    sys.stdin.read()
