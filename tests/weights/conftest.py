"""The `job` fixture, which makes publishers and subscribers in the test's own process."""

import pytest


@pytest.fixture
def job(endpoints, monkeypatch):
    from tests.weights.jobs import Job, be_patient  # imports NumPy

    be_patient(monkeypatch.setattr)
    job = Job(endpoints)
    yield job
    job.close()


@pytest.fixture
def small_chunks(monkeypatch):
    """Cuts even small tensors into several chunks."""
    monkeypatch.setattr("tensorxfer.weights._plan._SMALLEST_CHUNK", 2**11)
