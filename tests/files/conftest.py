import pytest

from tfkiln.cache_folders import CacheFolder


@pytest.fixture
def model_cache(tmp_path, monkeypatch):
    """The folder of whole compiled models, moved so that the test starts with none."""
    folder = tmp_path / "models"
    monkeypatch.setattr("tfkiln.cache.entries.MODELS", CacheFolder(str(folder), 1 << 30))
    monkeypatch.setattr("tfkiln.extensions._extensions", [])
    return folder
