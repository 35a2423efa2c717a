"""Receivers of OTLP, which read what they get with OpenTelemetry's own messages."""

import collections
import concurrent.futures
import gzip
import http.server
import ssl
import threading

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from support import wait_until

Request = trace_service_pb2.ExportTraceServiceRequest
Response = trace_service_pb2.ExportTraceServiceResponse


def attributes(owner):
    return {x.key: getattr(x.value, x.value.WhichOneof("value")) for x in owner.attributes}


class Collector:
    """Listens on loopback. With `tls`, an attnd.Tls, it also demands a client's certificate.

    Attributes:
        requests: Those that it has taken.
        headers: Those of each attempt.
        faults: What befalls the next attempts: "busy", "refuse", or "reject one".
        awake: It answers nothing while this is clear.
    """

    def __init__(self, tls=None):
        self.requests, self.headers = [], []
        self.faults = collections.deque()
        self.awake = threading.Event()
        self.awake.set()
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._start(tls)}"

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.awake.set()
        self._stop()

    def variables(self, **more):
        """Returns the environment of a server that exports to it at once. `more` lack OTEL_."""
        own = dict(EXPORTER_OTLP_ENDPOINT=self.url, EXPORTER_OTLP_PROTOCOL=self.protocol)
        own |= dict(BSP_SCHEDULE_DELAY=1, EXPORTER_OTLP_TIMEOUT=600_000)
        return {f"OTEL_{name}": str(value) for name, value in (own | more).items()}

    def spans(self, method=""):
        scopes = [s for x in self.requests[:] for r in x.resource_spans for s in r.scope_spans]
        return [span for scope in scopes for span in scope.spans if span.name.endswith(method)]

    def await_span(self, request_id):
        def found():
            return [x for x in self.spans() if attributes(x)["attnd.request_id"] == request_id]

        wait_until(found)
        (span,) = found()
        return span

    def _take(self, request, headers):
        """Returns the fault, and the response."""
        self.headers.append({name.lower(): value for name, value in headers})
        self.awake.wait()
        fault = self.faults.popleft() if self.faults else None
        if fault is None:
            self.requests.append(request)
        rejected = (
            dict(rejected_spans=1, error_message="too old") if fault == "reject one" else None
        )
        return fault, Response(partial_success=rejected)


class HttpCollector(Collector):
    protocol = "http/protobuf"

    def _start(self, tls):
        take = self._take

        class Handler(http.server.BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            wbufsize = -1  # A reply in two writes would wait for a delayed ACK.

            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                if self.headers["Content-Encoding"] == "gzip":
                    body = gzip.decompress(body)
                headers = [*self.headers.items(), (":path", self.path)]
                fault, response = take(Request.FromString(body), headers)
                self.send_response({"busy": 503, "refuse": 400}.get(fault, 200))
                self.send_header("Content-Length", str(response.ByteSize()))
                self.end_headers()
                self.wfile.write(response.SerializeToString())

            def log_message(self, *parts):
                pass

        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        if tls:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=tls.ca_file)
            context.load_cert_chain(tls.cert_file, tls.key_file)
            context.verify_mode = ssl.CERT_REQUIRED
            self._server.socket = context.wrap_socket(self._server.socket, server_side=True)
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self._server.server_port

    def _stop(self):
        self._server.shutdown()
        self._server.server_close()


class GrpcCollector(Collector):
    protocol = "grpc"

    def Export(self, request, context):  # noqa: N802
        fault, response = self._take(request, context.invocation_metadata())
        codes = {"busy": grpc.StatusCode.UNAVAILABLE, "refuse": grpc.StatusCode.INVALID_ARGUMENT}
        if fault in codes:
            context.abort(codes[fault], fault)
        return response

    def _start(self, tls):
        self._server = grpc.server(concurrent.futures.ThreadPoolExecutor(2))
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(self, self._server)
        if tls:
            identity = tls.key_file.read_bytes(), tls.cert_file.read_bytes()
            credentials = grpc.ssl_server_credentials([identity], tls.ca_file.read_bytes(), True)
            port = self._server.add_secure_port("127.0.0.1:0", credentials)
        else:
            port = self._server.add_insecure_port("127.0.0.1:0")
        self._server.start()
        return port

    def _stop(self):
        self._server.stop(None).wait()
