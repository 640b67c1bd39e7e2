import pytest


@pytest.fixture
def saved(tmp_path):
    """Write text (as UTF-8) or bytes to a file, and return its path."""

    def save(content, name="ratings.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save
