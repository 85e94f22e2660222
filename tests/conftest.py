from functools import cache

import pytest
from hypothesis import settings

from tests.support.models import write_model

pytest.register_assert_rewrite("tests.support.oracles")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(name)` is the folder of one of `support.models.MODELS`. Do not change it."""
    return cache(lambda name: write_model(tmp_path_factory.mktemp(name), name))
