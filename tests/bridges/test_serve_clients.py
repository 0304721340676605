"""Slow, stalled, vanished and large clients, and what the others notice of them."""

import contextlib
import http.client
import json
import socket
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import tritonclient.http as triton
import uvicorn
from onnx.helper import make_node

from onnxcl.bridges.serve.budget import MemoryBudget
from onnxcl.bridges.serve.connection import Connection
from tests.bridges.served import first_output, serving, tensor, wait_until
from tests.support import make_model

MB = 2**20
COUNT = make_model(
    [make_node("Range", ["zero", "x", "one"], ["y"]), make_node("Neg", ["x"], ["z"])],
    {"x": np.array(0, np.int32)},
    ["y", "z"],
    {"zero": np.int32(0), "one": np.int32(1)},
)
PATH = "/v2/models/count/infer"
PATIENT = "from onnxcl.bridges.serve import budget; budget._EVICTION_LAG = 600"


def counting(folder, *options, prelude=""):
    return serving(folder, {"count": COUNT}, "count.onnx", "--fallback=error", *options, prelude=prelude)


def body(length, in_binary=True, **more):
    request = {"inputs": [tensor("x", np.array(length, np.int32))], "parameters": {"binary_data_output": in_binary}}
    return json.dumps(request | more).encode()


def post(content, missing=0, version="1.1"):
    return (
        f"POST {PATH} HTTP/{version}\r\nHost: a\r\nContent-Length: {len(content) + missing}\r\n\r\n".encode() + content
    )


def response(peer):
    (begun := http.client.HTTPResponse(peer)).begin()
    return begun


def is_serving(server):
    return np.array_equal(server.infer("count", x=np.array(3, np.int32)), [0, 1, 2])


def held(server):
    return server.metric("onnxcl_held_bytes", model="count")


@pytest.fixture
def send():
    """Opens a connection, sends the bytes, and leaves it open until the test ends."""
    with contextlib.ExitStack() as stack:

        def send(server, data):
            peer = stack.enter_context(socket.create_connection(server.address.split(":"), timeout=60))
            peer.sendall(data)
            return peer

        yield send


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with counting(tmp_path_factory.mktemp("count"), "--max-queue=2", "--max-body=40", prelude=PATIENT) as server:
        yield server


@pytest.fixture
def server(running):
    wait_until(lambda: not held(running))
    return running


def test_stalled_uploads_hold_no_place_in_the_queue(server, send):
    uploads = [send(server, post(body(2))[:-1]) for _ in range(20)]
    wait_until(lambda: held(server) == 20 * (len(body(2)) - 1))
    assert is_serving(server)
    uploads[0].sendall(b"}")
    assert response(uploads[0]).read().endswith(np.int32([0, 1, -2]).tobytes())


def test_unread_replies_count_against_the_limit_until_they_are_read(server, send):
    replies = [response(send(server, post(body(8 * MB)))) for _ in range(3)]
    assert [each.status for each in replies] == [200, 200, 503]
    assert "unread replies" in json.load(replies[2])["error"] and 64 * MB < held(server) < 65 * MB
    assert is_serving(server)
    assert np.arange(8 * MB, dtype=np.int32).tobytes() in replies[0].read()
    wait_until(lambda: held(server) < 33 * MB)
    assert response(send(server, post(body(8 * MB)))).status == 200


def test_a_long_json_reply_is_made_only_as_it_is_read(server, send):
    reply = response(send(server, post(body(8 * MB, in_binary=False))))
    assert b'"data": [0, 1, 2, ' in reply.read(1000)
    assert reply.chunked and 32 * MB < held(server) < 33 * MB  # as text it has 70 MB
    assert server.ask("/v2/health/live")[0] == 200 and is_serving(server)


@pytest.mark.parametrize("version", ["1.0", "1.1"])
def test_a_long_json_reply_is_whole(server, send, version):
    reply = json.load(response(send(server, post(body(70_000, in_binary=False), version=version))))
    assert [output["data"] for output in reply["outputs"]] == [list(range(70_000)), [-70_000]]


@pytest.mark.parametrize("is_mixed", [False, True])
def test_tritonclient_reads_a_long_json_reply(server, is_mixed):
    given = triton.InferInput("x", [], "INT32").set_data_from_numpy(np.array(70_000, np.int32))
    outputs = [triton.InferRequestedOutput("y", False), triton.InferRequestedOutput("z", is_mixed)]
    with triton.InferenceServerClient(server.address) as client:
        result = client.infer("count", [given], outputs=outputs)
    assert np.array_equal(result.as_numpy("y"), np.arange(70_000)) and result.as_numpy("z") == -70_000


def test_pipelined_requests_are_answered_in_order(server, send):
    lengths = list(range(2, 12)) * 20
    peer = send(server, b"".join(post(body(n, in_binary=False)) for n in lengths))
    with peer.makefile("rb") as stream:
        for n in lengths:
            assert stream.readline().startswith(b"HTTP/1.1 200")
            length = int(http.client.parse_headers(stream)["Content-Length"])
            assert first_output(json.loads(stream.read(length))).tolist() == list(range(n))


def test_endless_headers_are_refused(server, send):
    assert response(send(server, b"GET /v2 HTTP/1.1\r\n" + b"A: b\r\n" * 300)).status == 431


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has neither SIGTERM nor a limit on open files")
def test_stalled_clients_neither_use_up_the_files_nor_block_sigterm(tmp_path, send):
    prelude = """import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
from onnxcl.bridges.serve import connection; connection._MAX_LAG_UNDER_PRESSURE = 0.5"""
    with counting(tmp_path, prelude=prelude) as server:
        reader, upload = response(send(server, post(body(8 * MB)))), send(server, post(b"{", missing=9))
        wait_until(lambda: held(server) > 32 * MB and not server.metric("onnxcl_pending_requests", model="count"))
        for n in range(200):
            send(server, b"GET /v2" * (n % 2))
        assert is_serving(server)
        server.process.terminate()
        assert server.process.wait(60) == 0
        assert response(upload).status == 408
        with pytest.raises((http.client.IncompleteRead, ConnectionError)):
            reader.read()


def test_sigterm_does_not_wait_for_work_whose_client_has_gone(tmp_path, send):
    prelude = """import threading
from onnxcl.bridges.serve import app; app._CLOSING_SECONDS = 0
from onnxcl.engine.planner import Planner
Planner._add_variant = lambda *_: print("compiling", flush=True) or threading.Event().wait()"""
    with counting(tmp_path, prelude=prelude) as server:
        peer = send(server, post(body(3)))
        assert server.process.stdout.readline() == "compiling\n"
        peer.close()
        server.stop()
        assert server.process.wait(60) == 0


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr("onnxcl.bridges.serve.connection.time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


@pytest.fixture
def connection(clock):
    """On a transport that leads nowhere, and with an application that never answers."""
    loop = Mock(create_task=lambda coroutine, **_: coroutine.close() or Mock())
    config = uvicorn.Config(Mock(), interface="asgi3", ws="none", log_config=None)
    connection = Connection(config, uvicorn.server.ServerState(), {}, loop, max_connections=9)
    transport = Mock(get_extra_info=lambda *_: None, get_write_buffer_size=lambda: 0, is_closing=lambda: False)
    connection.connection_made(transport)
    return connection


@pytest.mark.parametrize(("rate", "lag"), [(1000, 0), (500, 0), (250, 50), (0, 100)])
def test_an_upload_falls_behind_only_below_500_bytes_a_second(clock, connection, rate, lag):
    connection.data_received(post(bytes(10_000), missing=MB))  # a head start earns nothing
    for second in range(100):
        clock.now = second + 1
        connection.data_received(bytes(rate))
        connection.cycle.body = bytearray()  # as the application would take it
    assert connection.lag() == lag


def test_a_reader_lags_only_while_it_takes_nothing_of_a_reply_that_is_ready(clock, connection):
    connection.data_received(post(b"{}"))
    lags = []
    for clock.now, unsent in [(500, 0), (550, 900), (600, 800), (650, 700), (700, 700), (750, 700)]:
        connection.transport.get_write_buffer_size = lambda unsent=unsent: unsent
        lags.append(connection.lag())
    assert lags == [0, 0, 0, 0, 50, 100]


def test_a_flood_of_pipelined_requests_is_parsed_only_as_it_is_answered(connection):
    connection.data_received(b"GET /v2 HTTP/1.1\r\n\r\n" * 10_000)
    assert 0 < len(connection.pipeline) < 1000 and not connection.transport.abort.called


def clients(*lags):
    return [Mock(held_bytes=0, lag=lambda lag=lag: lag) for lag in lags]


def test_the_longest_stalled_client_gives_up_its_room():
    budget, (*holders, newcomer) = MemoryBudget(3, 10 * MB), clients(0, 30, 20, 0)
    assert all(budget.claim(client, 10 * MB) for client in (*holders, newcomer))
    assert [client.drop.called for client in holders] == [False, True, False] and budget.held_bytes == 30 * MB


def test_steady_clients_keep_their_room_but_leave_some_for_small_ones():
    budget, (*holders, large, small) = MemoryBudget(3, 10 * MB), clients(1, 1, 1, 0, 0)
    assert all(budget.claim(client, 10 * MB) for client in holders)
    assert not budget.claim(large, 10 * MB) and budget.claim(small, MB)
    assert not any(client.drop.called for client in holders)


def test_one_reply_beyond_the_limit_is_sent_and_shuts_nobody_out():
    budget, (huge, other) = MemoryBudget(3, 10 * MB), clients(0, 0)
    assert budget.claim(huge, 500 * MB) and budget.claim(other, 10 * MB)
