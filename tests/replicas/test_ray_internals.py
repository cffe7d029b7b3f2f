"""The changes to Ray's private parts. No Ray is started here."""

import pytest

from loopserve import ConfigError

ray = pytest.importorskip("ray")
ray_internals = pytest.importorskip("loopserve.replicas.ray_internals")


def test_the_services_that_call_other_hosts_are_off_only_while_ray_starts():
    node, original = ray_internals.Node, ray_internals.Node.start_api_server
    with ray_internals.starting_offline():
        assert {node.start_api_server, node.start_monitor, node.start_log_monitor} == {node.start_monitor}
    assert node.start_api_server is original


@pytest.mark.parametrize("version", ["2.60.0", "2.62.0", "2.610.0"])
def test_an_unchecked_version_starts_no_local_ray(monkeypatch, version):
    monkeypatch.setattr(ray, "__version__", version)
    with pytest.raises(ConfigError, match=f"this is {version}"):
        ray_internals.starting_offline()


def test_a_name_that_ray_lacks_is_an_error(monkeypatch):
    monkeypatch.delattr(ray_internals.Node, "start_api_server")
    with pytest.raises(AttributeError, match="start_api_server"), ray_internals.starting_offline():
        pass
