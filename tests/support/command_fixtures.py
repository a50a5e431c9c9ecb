"""Fixtures for the tests that start whole clusters."""

import functools

import pytest

from tests.support.commands import Shell


@functools.cache
def _target(base):
    from tests.support.tiny_models import tiny_model

    return str(tiny_model(base / "tiny-target"))


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    """Drafted by itself in int8, it accepts most proposals but not all."""
    return _target(tmp_path_factory.getbasetemp())


@pytest.fixture
def shell(tmp_path):
    with Shell(tmp_path) as shell:
        yield shell
