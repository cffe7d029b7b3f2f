"""Requests as they come over the connection, including those that offer to upgrade it to HTTP/2."""

import http.client
import json
import logging
import socket
import time

import pytest

from loopserve.server.settings import MAX_HEADER_BYTES
from tests.server.harness import OFFER, PATIENCE, SUM, WORKING


def offering(body, last=False):
    head = b"POST /tokenize HTTP/1.1\r\nhost: localhost\r\nconnection: upgrade\r\nupgrade: h2c\r\n"
    return head + (b"connection: close\r\n" if last else b"") + b"content-length: %d\r\n\r\n" % len(body) + body


def exchange(server, *parts):
    """Sends each part by itself, and returns all that the server writes until it hangs up."""
    with socket.create_connection(("127.0.0.1", server.port), PATIENCE) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        for part in parts:
            connection.sendall(part)
            time.sleep(0.002)
        with connection.makefile("rb") as reply:
            return reply.read()


@pytest.mark.parametrize("chunked", [False, True])
def test_calls_that_offer_an_upgrade_are_answered_on_one_connection(demo, caplog, chunked):
    connection, ports = http.client.HTTPConnection("127.0.0.1", demo.port, timeout=PATIENCE), set()
    for padding in (0, 300_000, 0):
        body = json.dumps({"prompt": SUM, "temperature": 0, "user": " " * padding}).encode()
        connection.request("POST", "/v1/completions", [body[:9], body[9:]] if chunked else body, OFFER)
        ports.add(connection.sock.getsockname()[1])
        assert json.load(connection.getresponse())["choices"][0]["text"] == WORKING
    connection.close()
    assert len(ports) == 1
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_offers_in_a_row_are_answered_in_order_wherever_they_are_cut(demo):
    first, second = b'{"prompt": "1+2"}', b'{"prompt": "34"}'
    expected = [demo.post("/tokenize", body).data for body in (first, second)]
    data = offering(first) + offering(second, last=True)
    for cut in range(len(data)):
        replies = exchange(demo, data[:cut], data[cut:]).split(b"HTTP/1.1 ")[1:]
        assert [reply.partition(b"\r\n\r\n")[2] for reply in replies] == expected


def test_the_body_of_an_offer_is_never_read_as_a_request(demo):
    hidden = b"GET /version HTTP/1.1\r\nhost: localhost\r\n\r\n"
    replies = exchange(demo, offering(hidden) + offering(b'{"prompt": "1"}', last=True))
    assert [reply[:3] for reply in replies.split(b"HTTP/1.1 ")[1:]] == [b"400", b"200"]


def test_an_offer_keeps_the_key_and_the_limit_on_headers(serve):
    server, body = serve(api_key="secret"), {"prompt": SUM}
    allowed = OFFER | {"authorization": "Bearer secret"}
    assert server.post("/tokenize", body, OFFER).status == 401
    assert server.post("/tokenize", body, allowed).status == 200
    assert server.post("/tokenize", body, allowed | {"upgrade": "a" * MAX_HEADER_BYTES}).status == 431


@pytest.mark.parametrize("line", [b"CONNECT /health HTTP/1.1", b"GET /health HTTP/1.1\r\nno colon", b"\x16\x03\x01"])
def test_a_tunnel_or_broken_http_gets_one_error_and_is_hung_up_on(demo, line):
    head, _, body = exchange(demo, line + b"\r\nhost: localhost\r\n\r\n").partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 400")
    assert json.loads(body)["error"]["message"] == "the request is not valid HTTP, or asks for a tunnel"
