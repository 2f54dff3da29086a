import json
from pathlib import Path

import emulation
import pytest
from emulation import avx512
from hypothesis import HealthCheck, settings

import fractalmm as fm
from fractalmm.packaging import sources

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("thorough", settings.get_profile("seeded"), max_examples=500)
settings.load_profile("seeded")
avx512.install()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory, request):
    """Kernels are compiled afresh, once for all of a run's workers, and the user's own cache is left alone."""
    folder = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(
            "XDG_CACHE_HOME", str((folder.parent if hasattr(request.config, "workerinput") else folder) / "cache")
        )
        yield


@pytest.fixture
def threads():
    yield fm.set_num_threads
    fm.set_num_threads(None)


@pytest.fixture
def shared_cases():
    def read(name):
        path = Path(__file__).parents[2] / "shared" / "cases" / name
        if not path.exists():
            pytest.skip(f"{name} is kept outside the repository, and is not here")
        return json.loads(path.read_text())

    return read


@pytest.fixture(scope="session")
def emulation_environment(tmp_path_factory):
    return emulation.build(tmp_path_factory.mktemp("emulation"))


@pytest.fixture
def gpu(emulation_environment, monkeypatch):
    """An emulated GPU, as a function that sets its capability. It starts as 90."""
    from emulation.libraries import patch_torch

    for name, value in emulation_environment.items():
        monkeypatch.setenv(name, value)
    emulation.driver()
    patch_torch(monkeypatch.setattr)

    def become(capability):
        monkeypatch.setenv("EMULATED_CAPABILITY", str(capability))
        sources.forget_kernels()

    become(90)
    yield become
    become(0)


@pytest.fixture
def hub():
    import huggingface_hub

    try:
        for name in ("HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small"):
            huggingface_hub.hf_hub_download(name, "config.json")
    except OSError as error:
        pytest.skip(f"the model cannot be fetched here: {error}")
