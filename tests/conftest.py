import os

import pytest
from hypothesis import settings

os.environ.update(ORT_DISABLE_TELEMETRY="1", CI="true")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
