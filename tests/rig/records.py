"""The record of runs, as `status` reads it."""

from rocm_boost.report import runs
from rocm_boost.runs import folder, snapshot
from rocm_boost.state import process
from tests.rig.boost import boosted


def recorded_runs(home):
    with boosted(home=str(home)):
        found = runs.describe(is_remote=False)
    assert found["record"]["error"] is None
    return found["runs"]


def record_this_process(run="0" * 16, program="app.py", token="0" * 8):
    """What the recorder would write now. It is off under `boosted`."""
    gpus = [device for device in process.devices.values() if device.arch]
    file = folder.file_of(folder.path(), run, token)
    folder.write(file, snapshot.take(program, 0, gpus, ended=True))
    return file
