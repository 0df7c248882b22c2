"""Fixtures for running the manual's examples."""

import pytest
from hypothesis import settings


@pytest.fixture
def few_hypothesis_examples():
    settings.register_profile("few", settings.get_profile("seeded"), max_examples=2)
    settings.load_profile("few")
    yield
    settings.load_profile("seeded")
