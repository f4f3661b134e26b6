from tests.cli.conftest import waypost

__all__ = ["waypost"]
