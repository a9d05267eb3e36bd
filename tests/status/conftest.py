from tests.status.desk import desk  # noqa: F401
