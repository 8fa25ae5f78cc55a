import asyncio
import logging
import socket
import threading

import httpx
import pytest

from airflow_hpc_provider._core.model.faults import AccessDenied, UnknownHost
from airflow_hpc_provider._core.schedulers.http import Http
from airflow_hpc_provider.exceptions import ClusterUnreachable, OutcomeUnknown
from tests.standins.bohrium.wire import Raw, loopback_server


@pytest.fixture
def server():
    """Answers with its `replies` in turn, and keeps the `requests`."""

    def answer(request):
        server.requests.append(request)
        return server.replies.pop(0)

    with loopback_server("any", answer) as server:
        server.url, server.replies, server.requests = f"http://127.0.0.1:{server.server_port}", [], []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def post(url, timeout=30, **options):
    async def run():
        http = Http(timeout=timeout, headers={"accessKey": "s3cret"}, secrets=["s3cret"])
        try:
            return await http.request("POST", url, **options)
        finally:
            await http.close()

    return asyncio.run(run())


@pytest.mark.parametrize("reply", [Raw(None), Raw(502, b"s3cret"), Raw(200, b"{", {"Content-Length": 9})])
@pytest.mark.parametrize(("once", "error"), [(True, OutcomeUnknown), (False, ClusterUnreachable)])
def test_request_that_may_have_arrived_is_not_repeated(server, reply, once, error):
    server.replies = [reply]
    with pytest.raises(error) as caught:
        post(server.url, once=once)
    assert len(server.requests) == 1
    assert "s3cret" not in str(caught.value)


def test_silence_leaves_the_outcome_open_but_a_refused_connection_does_not():
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{port.getsockname()[1]}"
        with pytest.raises(ClusterUnreachable, match="Could not connect"):
            post(url, once=True)
        port.listen()
        with pytest.raises(OutcomeUnknown, match="ReadTimeout"):
            post(url, timeout=1, once=True)


def test_name_that_does_not_resolve(monkeypatch):
    def fail(*_, **__):
        raise socket.gaierror(socket.EAI_NONAME, "not known")

    monkeypatch.setattr(socket, "getaddrinfo", fail)
    with pytest.raises(UnknownHost):
        post("http://localhost")


def test_rate_limit_is_waited_for_and_a_denial_is_not(server):
    server.replies = [Raw(429, b"", {"Retry-After": "0"}), Raw(401, b"bad key s3cret")]
    with pytest.raises(AccessDenied, match=r"bad key \*\*\*"):
        post(server.url, once=True)
    assert len(server.requests) == 2


def test_credentials_do_not_follow_a_redirect(server):
    server.replies = [Raw(307, b"", {"Location": f"{server.url}/elsewhere"})]
    assert post(server.url).status == 307
    assert len(server.requests) == 1


def test_only_our_urls_are_kept_out_of_the_log(server, caplog):
    caplog.set_level(logging.INFO, "httpx")
    server.replies = [Raw(200), Raw(200)]
    post(f"{server.url}/ours")
    httpx.get(f"{server.url}/theirs")
    assert "/theirs" in caplog.text
    assert "/ours" not in caplog.text
