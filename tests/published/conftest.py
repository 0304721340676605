import pytest


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """Kernels that other tests built would hide those that this one needs."""
    monkeypatch.setenv("ONNXCL_CACHE_DIR", str(tmp_path / "cache"))
