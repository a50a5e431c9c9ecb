from tests.support.command_fixtures import shell, target  # noqa: F401
