import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.cli.machine import Machine


@pytest.fixture(scope="session")
def made_up_loader(tmp_path_factory):
    library = tmp_path_factory.mktemp("level_zero") / "loader.so"
    source = Path(__file__).with_name("level_zero.c")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
    return library


@pytest.fixture
def machine(monkeypatch, made_up_loader):
    # Unlike pytest's own directories, this one is open to the user that some tests become.
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory).resolve()
        root.chmod(0o755)
        yield Machine(root, monkeypatch, made_up_loader)
