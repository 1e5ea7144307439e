"""Restarts behind real nginx, the health port, and the manual's manifest."""

import itertools
import json
import re
import shutil
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from configparser import ConfigParser
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest
import yaml

from tailrace.cli.flags import read_settings
from tailrace.cli.main import parse
from tailrace.ipc.probes import answer_probe
from tailrace.ipc.settings_check import check
from tests.servers import Server, free_port, health_port_of, starting, wait_for

PATH = "/v1/completions"
EXAMPLES = Path(__file__).parents[2] / "examples"
NGINX = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
# The first proxy has nginx's defaults. The second keeps its connections, and tries a closed port again at once.
CONFIG = """
daemon off; master_process off; pid nginx.pid; events {}
http {
    access_log off;
    client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp; uwsgi_temp_path temp; scgi_temp_path temp;
    upstream plain { server 127.0.0.1:%(one)d; server 127.0.0.1:%(other)d; }
    upstream kept { server 127.0.0.1:%(one)d max_fails=0; server 127.0.0.1:%(other)d max_fails=0; keepalive 8; }
    server { listen 127.0.0.1:%(plain)d; location / { proxy_pass http://plain; } }
    server {
        listen 127.0.0.1:%(kept)d;
        location / { proxy_pass http://kept; proxy_http_version 1.1; proxy_set_header Connection ""; }
    }
}
"""


def replaying(port):
    flags = "--port", port, "--health-port", 0, "--replay-step-ms", 10, "--num-postprocess-workers", 1
    return starting(*flags, trace=[[[300]] * 200])


def is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def nginx(folder, one, other):
    ports = {"one": one.port, "other": other.port, "plain": free_port(), "kept": free_port()}
    (folder / "nginx.conf").write_text(CONFIG % ports)
    with subprocess.Popen([NGINX, "-p", folder, "-c", "nginx.conf", "-e", "log"]) as process:
        try:
            wait_for(lambda: is_open(ports["plain"]) and is_open(ports["kept"]))
            yield [Server(ports[name], process, folder / "log") for name in ("plain", "kept")]
        finally:
            process.terminate()


@contextmanager
def load(proxies):
    """Whole and streamed requests through each proxy, back to back. Gives the list of their answers' statuses."""
    is_over, statuses = threading.Event(), []

    def ask_on(proxy, streams, num_tokens):
        while not is_over.is_set():
            status, data = proxy.ask(PATH, {"prompt": "Hi", "max_tokens": num_tokens, "stream": streams})
            statuses.append(status if b'"finish_reason":"length"' in data else (status, data))

    clients = list(itertools.product(proxies, (False, True), (1, 20)))
    with ThreadPoolExecutor(len(clients)) as pool:
        asking = [pool.submit(ask_on, *client) for client in clients]
        try:
            yield statuses
        finally:
            is_over.set()
    for each in asking:
        each.result()


def wait_until_used(server):
    wait_for(lambda: server.status()["totals"]["prompt_tokens"] >= 20)


@pytest.mark.skipif(not NGINX, reason="nginx is not installed")
def test_a_restart_behind_nginx_loses_no_request(tmp_path):
    with ExitStack() as stack:
        old, other = (stack.enter_context(replaying(free_port())) for _ in range(2))
        proxies = stack.enter_context(nginx(tmp_path, old.wait_until_serving(), other.wait_until_serving()))
        with load(proxies) as statuses:
            wait_until_used(old)
            probes = health_port_of(old)
            assert (probes.ask("/ready")[0], probes.ask(PATH)[0]) == (200, 404)
            with old.send(PATH, {"prompt": "Hi", "max_tokens": 150, "stream": True}) as kept:
                stream = kept.getresponse()
                old.process.terminate()
                wait_for(lambda: probes.ask("/ready") == (503, b'{"status":"draining"}'))
                wait_for(lambda: not is_open(old.port))
                assert probes.ask("/health")[0] == 200
                assert stream.read().endswith(b"[DONE]\n\n")
                kept.request("POST", PATH, json.dumps({"prompt": "Hi", "max_tokens": 1}))
                last = kept.getresponse()
                assert (last.status, last.getheader("connection")) == (200, "close")
            assert old.process.wait(20) == 0 and "Traceback" not in old.log

            new = stack.enter_context(replaying(old.port))
            probes = health_port_of(new)
            assert not is_open(old.port) and probes.ask("/health") == (503, b'{"status":"starting"}')
            wait_for(lambda: probes.ask("/ready")[0] == 200)
            wait_until_used(replace(new, port=old.port))
        assert set(statuses) == {200}


def test_the_manifest_fits_the_parser_and_the_probes():
    deployment, service = yaml.safe_load_all((EXAMPLES / "kubernetes.yaml").read_text())
    pod = deployment["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    check(settings := read_settings(parse(container["args"])))
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert (settings.host, ports[service["spec"]["ports"][0]["targetPort"]]) == ("0.0.0.0", settings.port)

    def passes_in(probe):
        asked = container[probe]["httpGet"]
        assert ports[asked["port"]] == settings.health_port
        states = ("starting", "ready", "recovering", "draining")
        return [state for state in states if answer_probe(asked["path"], state)[0] == 200]

    assert passes_in("startupProbe") == passes_in("livenessProbe") == ["ready", "recovering", "draining"]
    assert passes_in("readinessProbe") == ["ready"]
    pause = int(container["lifecycle"]["preStop"]["exec"]["command"][-1])
    assert pod["terminationGracePeriodSeconds"] > pause + settings.drain_timeout


def test_the_dockerfile_copies_files_that_exist():
    lines = [line.split() for line in (EXAMPLES / "Dockerfile").read_text().splitlines()]
    sources = [source for words in lines if words[:1] == ["COPY"] for source in words[1:-1]]
    assert sources and all((EXAMPLES.parent / source).exists() for source in sources)


def test_the_image_has_every_extra_and_checks_its_extensions():
    text, setup = (EXAMPLES / "Dockerfile").read_text(), ConfigParser()
    setup.read(EXAMPLES.parent / "setup.cfg")
    assert {*re.search(r"/src\[(.*)\]", text)[1].split(","), "dev"} == set(setup["options.extras_require"])
    assert all(find_spec(name).origin.endswith(".so") for name in re.search("'import (.*)'", text)[1].split(", "))
