import json

import pytest

from tests import rig
from tests.contract import subjects

HOSTS = {"vllm": "0.30.0"}  # Newer releases have some of our tiles already.


@pytest.fixture(scope="session")
def run_child(tmp_path_factory):
    def run(scenario, env=None):
        file = tmp_path_factory.mktemp("contract") / "seen.json"
        command = ["-m", "tests.contract.child", scenario, file]
        result = rig.run(command, env=env, hosts=HOSTS, timeout=900)
        return json.loads(file.read_text()) | {"stdout": result.stdout, "stderr": result.stderr}

    return run


@pytest.fixture(scope="session")
def on_rocm():
    return {"ROCM_BOOST_ARCH": subjects.ARCH, "ROCM_BOOST_SET": subjects.NO_LIMITS}
