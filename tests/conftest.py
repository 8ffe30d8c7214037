import os
import tempfile

# Before anything reads them: the tests' servers keep their files out of the user's own folders.
_cache = os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))  # noqa: PTH111
os.environ.setdefault("HF_HOME", f"{_cache}/huggingface")
_home = tempfile.TemporaryDirectory(prefix="doraserve-tests-")
for _kind in ("DATA", "STATE", "CACHE"):
    os.environ[f"XDG_{_kind}_HOME"] = f"{_home.name}/{_kind.lower()}"
for _name in [name for name in os.environ if name.startswith("DORASERVE_")]:
    del os.environ[_name]
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
os.environ["TRITON_INTERPRET"] = "1"

import pytest
from hypothesis import settings

from doraserve.engine import BlockingEngine, Options
from tests import models, oracle
from tests.servers import Server

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def base_of(tmp_path_factory):
    """Makes each tiny random model once."""
    made = {}

    def base_of(family="llama", **config):
        key = family, repr(config)
        if key not in made:
            made[key] = models.save_tiny(tmp_path_factory.mktemp(family), family, **config)
        return made[key]

    return base_of


@pytest.fixture(scope="session")
def base(base_of):
    return base_of()


@pytest.fixture(scope="session")
def adapter_dir(base, tmp_path_factory):
    return oracle.save_mix(base, tmp_path_factory.mktemp("adapters"))


@pytest.fixture
def start(tmp_path):
    """Starts engines that end with the test. They share one store."""
    started = []

    def start(model, **options):
        options = {"dtype": "float32", "device": "cpu", "kernels": "numba"} | options
        options = {"store_dir": tmp_path / "store", "source_root": [tmp_path.parent]} | options
        started.append(BlockingEngine(Options(str(model), **options)))
        return started[-1]

    yield start
    for engine in started:
        engine.close()


@pytest.fixture(scope="session")
def server(base, adapter_dir, tmp_path_factory):
    """One real server, for the tests that leave it as they found it."""
    flags = ["--adapter-dir", adapter_dir, "--source-root", tmp_path_factory.getbasetemp()]
    with Server(base, tmp_path_factory.mktemp("server"), *flags) as server:
        yield server
