"""HTTPS and gRPC over TLS, with real clients, and a connection's limits in memory."""

import asyncio
import http.client
import ssl
import subprocess
from contextlib import closing

import grpc
import openai
import pytest
import uvicorn
from grpc_health.v1 import health_pb2, health_pb2_grpc
from uvicorn.server import ServerState

from tailrace.gateways.certificates import server_context
from tailrace.gateways.http.connections import IDLE_SECONDS, PATIENCE_SECONDS, Connections
from tailrace.gateways.http.tls import TlsConnection
from tailrace.ipc.settings import Settings
from tailrace.ipc.settings_check import check
from tests.servers import SMALL, starting
from tests.tailrace.gateways.test_connections import GET, Wire
from tests.tailrace.replays import SENTENCE, cut

TEXT = SENTENCE * 40  # with logprobs, several records of TLS


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """A certificate for 127.0.0.1 and its key. It signs itself, and serves the client too."""
    certificate, key = (str(tmp_path_factory.mktemp("tls") / name) for name in ("certificate.pem", "key.pem"))
    command = "openssl req -x509 -nodes -subj /CN=test -newkey ec -pkeyopt ec_paramgen_curve:P-256 -addext"
    words = [*command.split(), "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run(words, check=True, capture_output=True)
    return certificate, key


def test_both_ports_speak_tls_and_admit_only_clients_with_a_certificate(pair):
    certificate, key = pair
    flags = "--ssl-certfile", certificate, "--ssl-keyfile", key, "--ssl-ca-certs", certificate, "--ssl-cert-reqs", 2
    known, unknown = (ssl.create_default_context(cafile=certificate) for _ in range(2))
    known.load_cert_chain(*pair)
    with starting(*flags, "--grpc-port", 0, "--allowed-origins", '["*"]', trace=[cut(TEXT, 20)]) as server:
        port, grpc_address = server.wait_for_log(r"at https://127.0.0.1:(\d+), grpcs://(\S+)").groups()
        transport = openai.DefaultHttpxClient(verify=known, headers={"origin": "https://a.example"})
        with openai.OpenAI(base_url=f"https://127.0.0.1:{port}/v1", api_key="none", http_client=transport) as client:
            request = {
                "model": SMALL,
                "messages": [{"role": "user", "content": "Hi"}],
                "extra_body": {"a": "a" * 2**20},
            }
            stream = client.chat.completions.create(**request, stream=True)
            assert stream.response.headers["access-control-allow-origin"] == "https://a.example"
            assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == TEXT
            assert client.chat.completions.create(**request, logprobs=True).choices[0].message.content == TEXT
        plain = http.client.HTTPConnection("127.0.0.1", port)
        for link in (plain, http.client.HTTPSConnection("127.0.0.1", port, context=unknown)):
            with closing(link), pytest.raises((OSError, http.client.HTTPException)):
                link.request("GET", "/health")
                link.getresponse()

        def ask_grpc(*credentials):
            with grpc.secure_channel(grpc_address, grpc.ssl_channel_credentials(*credentials)) as channel:
                return health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=30).status

        with open(certificate, "rb") as chain, open(key, "rb") as secret:
            chain, secret = chain.read(), secret.read()
        assert ask_grpc(chain, secret, chain) == health_pb2.HealthCheckResponse.SERVING
        with pytest.raises(grpc.RpcError):
            ask_grpc(chain)
        assert "Traceback" not in server.log


class TlsWire(Wire):
    def __init__(self, loop, registry, pair):
        super().__init__(loop, Connections())
        context = server_context(Settings(model="m", ssl_certfile=pair[0], ssl_keyfile=pair[1]))
        config = uvicorn.Config(self.app, interface="asgi3", ws="none", log_config=None, proxy_headers=False)
        named = {"config": config, "server_state": ServerState(), "app_state": {}, "_loop": loop}
        self.connection = TlsConnection(context, registry, **named)
        self.connection.connection_made(self)
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        client = ssl.create_default_context(cafile=pair[0])
        self.tls = client.wrap_bio(self._incoming, self._outgoing, server_hostname="127.0.0.1")

    def until_done(self, action):
        """Carries bytes both ways, and to the server in pieces that cut through its records."""
        for _ in range(5):
            try:
                return action()
            except ssl.SSLWantReadError:
                while piece := self._outgoing.read(97):
                    self.send(piece)
                self._incoming.write(self.written)
                self.written = b""
        raise AssertionError("the server did not answer")


def test_a_connection_is_counted_before_its_handshake_and_a_stalled_reader_is_cut_off(pair):
    with closing(asyncio.new_event_loop()) as loop:
        registry = Connections()
        silent, stalled = (TlsWire(loop, registry, pair) for _ in range(2))
        assert len(list(registry)) == 2
        assert not silent.send(b"\x16\x03", IDLE_SECONDS - 1).is_closed and silent.send(b"", 1).is_closed
        stalled.until_done(lambda: stalled.tls.write(GET))
        assert stalled.until_done(stalled.tls.read).startswith(b"HTTP/1.1 200")
        stalled.num_unsent = 1
        assert not stalled.send(b"", PATIENCE_SECONDS - 1).is_closed and stalled.send(b"", 2).is_closed


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"ssl_certfile": None}, "--ssl-keyfile needs --ssl-certfile"),
        ({"ssl_certfile": " "}, "--ssl-certfile is empty"),
        ({"ssl_keyfile": None}, "cannot use --ssl-certfile and --ssl-keyfile"),
        ({"ssl_cert_reqs": 2}, "needs --ssl-ca-certs"),
        ({"ssl_ca_certs": "/nowhere"}, "cannot use --ssl-ca-certs: No such file"),
        ({"ssl_ciphers": "none such"}, "cannot use --ssl-ciphers"),
        ({"ssl_ciphers": "HIGH", "grpc_port": 0}, "--ssl-ciphers"),
        ({"allowed_origins": ["a.example"]}, "--allowed-origins takes"),
        ({"allow_credentials": True}, "--allow-credentials needs --allowed-origins"),
    ],
)
def test_what_would_not_guard_as_meant_is_refused(pair, given, words):
    settings = Settings(model="m", **{"ssl_certfile": pair[0], "ssl_keyfile": pair[1]} | given)
    with pytest.raises(ValueError, match=words):
        check(settings)
        server_context(settings)
