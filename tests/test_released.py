"""A program that was written against a release keeps working: nothing that it could use has gone or changed."""

import json

import pytest

from tests.checkpoints import FIXTURES
from tests.surface import command_line_surface, http_surface, python_surface

RELEASED = json.loads((FIXTURES / "released.json").read_text())


def assert_still_offered(released, found):
    assert released.keys() <= found.keys()
    # An argument that was required may have gained a default.
    offered = {name: {*entries, *(entry.removesuffix(" =") for entry in entries)} for name, entries in found.items()}
    assert [
        (name, entry) for name, entries in released.items() for entry in entries if entry not in offered[name]
    ] == []


def test_python_names_and_arguments():
    released, found = RELEASED["python"], python_surface()
    assert_still_offered(released, found)
    added = [entry for name in released if ":" in name for entry in found[name] if entry not in released[name]]
    assert [entry for entry in added if " =" not in entry and entry[0] != "*"] == [], "a new argument needs a default"


def test_commands_and_flags():
    assert_still_offered(RELEASED["command line"], command_line_surface())


def test_routes_fields_and_metrics(make_llm):
    for package in ("fastapi", "uvicorn", "prometheus_client", "openai"):
        pytest.importorskip(package)
    from tests.server.harness import Served

    server = Served(make_llm().engine, enable_control=True)
    try:
        assert_still_offered(RELEASED["http"], http_surface(server))
        assert server.get("/").status == 200
    finally:
        server.stop()
