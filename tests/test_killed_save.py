"""A process that dies during `save` leaves a whole file: the old one, or the new."""

import itertools
import multiprocessing
import os
import resource
import signal
import sys

import pytest
import slimtorch
import torch
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def die_at_file_operation(number):
    count = itertools.count()

    def hook(event, _):
        if event.startswith(("open", "os.", "shutil.")) and next(count) == number:
            die()

    sys.addaudithook(hook)


def die_at_byte(number):
    """The kernel cuts the write short and ends the process."""
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (number, number))


@pytest.fixture
def save_and_die(tmp_path):
    """Saves over an old file in a child process. Returns its exit code, and which file is there."""
    old, new, path = nn.Linear(32, 32), nn.Linear(32, 32), tmp_path / "model.safetensors"

    def child(arm, number):
        arm(number)
        slimtorch.save(new, path)
        os._exit(0)

    def run(arm, number):
        slimtorch.save(old, path)
        process = multiprocessing.get_context("fork").Process(target=child, args=(arm, number))
        process.start()
        process.join(60)
        process.kill()
        weight = slimtorch.load(old, path).weight
        [which] = [k for k, m in {"old": old, "new": new}.items() if torch.equal(m.weight, weight)]
        return process.exitcode, which

    return run


def test_halfway_through_the_bytes(save_and_die):
    assert save_and_die(die_at_byte, 2000) == (-signal.SIGXFSZ, "old")


def test_at_each_file_operation(save_and_die):
    outcomes = (save_and_die(die_at_file_operation, number) for number in range(100))
    killed = list(itertools.takewhile(lambda outcome: outcome != (0, "new"), outcomes))
    assert 3 <= len(killed) < 100
    assert killed[0] == (-signal.SIGKILL, "old")
    assert {code for code, _ in killed} == {-signal.SIGKILL}
