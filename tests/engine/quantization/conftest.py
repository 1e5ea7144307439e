from tests.engine.models.conftest import cpu, one_torch_thread  # noqa: F401
