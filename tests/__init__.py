import gc

import pytest

pytest.register_assert_rewrite("tests.driving", "tests.models.oracles")
gc.set_threshold(50_000)  # at the default, imports and engines set off thousands of collections that find little
