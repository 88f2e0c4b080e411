from pathlib import Path

import pytest

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def data():
    "The folder of real corpora, for tests marked `realdata`."
    if not DATA.is_dir():
        pytest.skip("../shared/data is absent")
    return DATA
