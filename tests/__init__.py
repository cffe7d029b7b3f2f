import pytest

pytest.register_assert_rewrite("tests.driving", "tests.models.oracles")
