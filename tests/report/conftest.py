from data.conftest import bucket  # noqa: F401 (a fixture)
