from tests.cli.conftest import plain_terminal, run  # noqa: F401
