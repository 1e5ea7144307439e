"""What the HTTP gateway reads outside a body, and the clients that depend on it."""

import asyncio
import http.client
import json
import socket

import openai
import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import ValidationError

from tailrace.gateways.http import app
from tailrace.ipc.api_errors import ErrorShape
from tailrace.ipc.routes import Route
from tailrace.ipc.settings import Settings
from tests.servers import SMALL, serve
from tests.tailrace.replays import SENTENCE, cut

BODY = {"inputs": "Hi"}
PLUGIN = """
from tailrace.lmi import TextGenerationOutput, output_formatter

@output_formatter
def who(output: TextGenerationOutput):
    return output.input.client_request_id if output.finished else ""
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    plugin = tmp_path_factory.mktemp("plugin") / "who.py"
    plugin.write_text(PLUGIN)
    with serve("--plugin", plugin, "--lmi-dialect", "async", trace=[cut(SENTENCE, 2)]) as server:
        yield server


@pytest.mark.parametrize(("model", "status"), [(SMALL, 200), ("other", 404)])
def test_each_place_where_lmi_clients_name_the_model(server, model, status):
    paths = [f"/predictions/{model}", f"/predictions/{model}/1", f"/models/{model}/invoke"]
    paths.append(f"/invocations?a=b&model_name={model.replace('/', '%2F')}")
    assert [server.ask(path, BODY)[0] for path in paths] == [status] * 4
    assert server.ask("/invocations", BODY, {"model_name": model})[0] == status
    assert server.ask(f"/predictions/{model}?model_name=third", BODY)[0] == status


def test_a_request_id_reaches_the_formatter_and_comes_back_with_every_answer(server):
    headers = {"X-Request-Id": "mine-7"}
    assert server.ask("/invocations", BODY, headers) == (200, b"mine-7")
    for path, body in [("/", BODY), ("/", BODY | {"stream": True}), ("/", {}), ("/nowhere", None), ("/ping", None)]:
        with server.open(path, body, headers) as response:
            assert response.getheader("x-request-id") == "mine-7"


def test_a_header_that_is_too_long_to_pass_on_is_refused_by_name(server):
    status, data = server.ask("/invocations", BODY, {"x-request-id": "a" * 1025})
    assert status == 431 and "x-request-id" in json.loads(data)["error"]["message"]


def test_the_openai_client_retrieves_one_model(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        assert client.models.retrieve(SMALL).id == SMALL
        with pytest.raises(openai.NotFoundError, match="does not exist"):
            client.models.retrieve("other")


def test_the_hubs_client_gets_tgis_format_whatever_the_servers_dialect_and_formatter(server):
    with InferenceClient(server.url, token="none") as client:
        whole = client.text_generation("Hi", details=True)
        assert (whole.generated_text, whole.details.finish_reason) == (SENTENCE, "eos_token")
        assert "".join(client.text_generation("Hi", stream=True)) == SENTENCE


@pytest.mark.parametrize("wrong", [{"max_new_tokens": -2}, {"typical_p": 0.5}, {"grammar": {"type": "xml"}}])
def test_the_hubs_client_gets_its_own_exception_with_the_parameters_name(server, wrong):
    with InferenceClient(server.url, token="none") as client, pytest.raises(ValidationError, match=min(wrong)):
        client.text_generation("Hi", **wrong)


@pytest.mark.parametrize(
    ("key", "method", "status"), [(b"wrong", "POST", 401), (b"k", "GET", 405), (b"k", "POST", 431)]
)
def test_a_route_gets_the_error_shape_and_the_headers_that_its_row_names(monkeypatch, key, method, status):
    shape = ErrorShape(lambda error: b'{"mine":%d}' % error.status)
    monkeypatch.setitem(app._HTTP_ROUTES, "/mine", Route("POST", "unused:unused", shape, ("x-mine",)))
    headers = [(b"authorization", b"Bearer " + key), (b"x-mine", b"a" * 1025)]
    scope, sent = {"path": "/mine", "method": method, "query_string": b"", "headers": headers}, []

    async def send(message):
        sent.append(message)

    asyncio.run(app.App(Settings(model="any", api_key=["k"]), None)(scope, None, send))
    assert (sent[0]["status"], json.loads(sent[1]["body"])) == (status, {"mine": status})


@pytest.mark.parametrize("is_chunked", [False, True])
@pytest.mark.parametrize("is_split", [False, True])
def test_an_offer_of_http_2_is_declined_and_the_connection_goes_on(server, is_chunked, is_split):
    body = json.dumps(BODY).encode()
    framing = b"Transfer-Encoding: chunked" if is_chunked else b"Content-Length: %d" % len(body)
    body = b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body) if is_chunked else body
    head = b"POST /generate HTTP/1.1\r\nHost: a\r\nConnection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\n" + framing
    with socket.create_connection(("127.0.0.1", server.port)) as link:
        for _ in range(2):
            if is_split:  # the body is sent only once the server has read the head
                link.sendall(head + b"\r\nExpect: 100-continue\r\n\r\n")
                assert link.recv(99).startswith(b"HTTP/1.1 100")
            link.sendall(body if is_split else head + b"\r\n\r\n" + body)
            with http.client.HTTPResponse(link) as response:
                response.begin()
                assert json.load(response)["generated_text"] == SENTENCE


def test_a_slash_too_many_is_forgiven_and_other_slips_are_named(server):
    assert {server.ask(path)[0] for path in ("/v1/models/", "/v1//models", "//v1/models")} == {200}
    assert b"base URL" in server.ask("/v1/v1/messages", BODY)[1]
    assert server.ask("/generate", BODY, {"content-encoding": "gzip"})[0] == 415
