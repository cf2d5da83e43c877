"""The guards and the pictures, on a server of the test's own."""

import io
import json
import socket
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest
from PIL import Image

from dnc_ext.errors import InputError
from dnc_ext.labeling.app import Page
from dnc_ext.labeling.server import serving
from tests.labeling.piles import COUNT, saved, session_for, write_labels

MARK = {"marks": [{"row": 9, "label": ["cat"]}]}


@pytest.fixture(scope="module")
def served(pile, tmp_path_factory):
    write_labels(table := tmp_path_factory.mktemp("served") / "labels.csv", range(3))
    page = Page()
    page.session = session_for(pile, table)
    with serving(page.app) as address:
        yield urlsplit(address), table


def ask(address, path, body=None, **headers):
    """A `path` that starts with / has no token."""
    connection = HTTPConnection(address.netloc)
    whole = path if path.startswith("/") else address.path + path
    text = body if body is None or isinstance(body, str) else json.dumps(body)
    connection.request("POST" if body else "GET", whole, text, headers)
    response = connection.getresponse()
    response.body = response.read()
    connection.close()
    return response


def test_it_listens_on_this_machine_only_and_has_a_new_token_each_time(served, monkeypatch):
    opened, create = [], socket.create_server
    monkeypatch.setattr(socket, "create_server", lambda at: opened.append(create(at)) or opened[0])
    with serving(Page().app) as address:
        assert opened[0].getsockname() == ("127.0.0.1", urlsplit(address).port)
        assert ask(urlsplit(address), "estimate").status == 503
    assert len(urlsplit(address).path) > 32
    assert urlsplit(address).path != served[0].path


def test_a_port_that_is_taken_is_refused(served):
    with (
        pytest.raises(InputError, match="cannot listen on port"),
        serving(Page().app, served[0].port),
    ):
        pass


@pytest.mark.parametrize("path", ["", "session", "main.js", "pictures/0/small", "mark"])
def test_nothing_is_served_without_the_token_or_to_another_site(served, path):
    (address, table), body = served, MARK if path == "mark" else None
    refused = [
        ask(address, f"/{path}", body),
        ask(address, f"{address.path[:-2]}/{path}", body),
        ask(address, f"{address.path[:-1]}0/{path}", body),
        ask(address, path, body, Host=f"example.org:{address.port}"),
        ask(address, path, body, Host="127.0.0.1.example.org"),
        ask(address, path, body, Origin="http://example.org"),
        ask(address, path, body, Origin="http://127.0.0.1:1"),
        ask(address, path, body, Origin="null"),
    ]
    assert {response.status for response in refused} == {403}
    assert 9 not in saved(table)
    if not body:
        tunnel = ask(address, path, Host="localhost:9", Origin="http://localhost:9")
        assert tunnel.status == 200
        assert "default-src 'self'" in tunnel.getheader("Content-Security-Policy")


@pytest.mark.parametrize(
    "path",
    [
        f"pictures/{COUNT}/small",
        "pictures/-1/small",
        "pictures/0/9",
        "00.png",
        "../app.py",
        "%2e%2e/app.py",
    ],
)
def test_only_the_listed_images_and_the_pages_files_are_served(served, path):
    assert ask(served[0], path).status == 404


def test_a_small_picture_has_the_files_own_pixels(served, pile):
    picture = Image.open(io.BytesIO(ask(served[0], "pictures/5/large").body))
    assert picture.tobytes() == Image.open(pile / "05.png").tobytes()


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("mark", "{"),
        ("mark", {"marks": [{"row": -1, "label": ["cat"]}]}),
        ("mark", {"marks": [{"row": 9, "label": "cat"}]}),
        ("mark", {"marks": [{"row": 9, "label": ["cat", "dog"]}]}),
        ("rename", {"name": "cat", "to": "\ud800"}),
        ("undo", {"change": 0}),
        ("view", {"view": "similar", "of": COUNT, "shown": [], "seen": [], "count": 1}),
    ],
)
def test_a_bad_request_changes_nothing(served, path, body):
    before = served[1].read_bytes()
    assert ask(served[0], path, body).status in (400, 409)
    assert served[1].read_bytes() == before
