"""An exit, an abort or a hang costs one call, and no process is left behind."""

import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch

from tfmcert.workers import Lost, Worker

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the state is inherited by a fork")


def act(state, name):
    return state[name]()


@pytest.fixture
def worker():
    lock = threading.Lock()
    actions = {
        "unpicklable": lock.locked,
        "exit": lambda: os._exit(0),
        "killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
        "hang": lambda: time.sleep(600),
        "child": lambda: subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid,
        "threads": lambda: (torch.set_num_threads(2), float(torch.ones(2**20).exp().log().mean()))[1],
    }
    yield (made := Worker(actions))
    made.stop()


def has_ended(pid):
    for _ in range(200):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.05)
    return False


@pytest.mark.parametrize(
    ("action", "timeout", "message"), [("exit", 60, "code 0"), ("killed", 60, "SIGKILL"), ("hang", 0.2, "not finish")]
)
def test_a_loss_costs_one_call_and_ends_the_estimators_children(worker, action, timeout, message):
    child = worker.call(act, "child", timeout=60)
    with pytest.raises(Lost, match=message):
        worker.call(act, action, timeout=timeout)
    assert has_ended(child)
    assert worker.call(act, "unpicklable", timeout=60) is False


def test_a_worker_can_use_threads_after_its_parent_has(worker):
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    torch.ones(2**20).exp()
    torch.set_num_threads(before)
    assert worker.call(act, "threads", timeout=30) == pytest.approx(1)


PARENT = """
import os, re
from tfmcert.workers import Worker

def pid(_):
    return os.getpid()

def hold_the_interpreter(_):
    re.match("(a+)+b", "a" * 99)

worker = Worker(None)
print(worker.call(pid, timeout=60), flush=True)
worker.call(hold_the_interpreter, timeout=600)
"""


def test_a_worker_ends_when_its_parent_is_killed():
    with subprocess.Popen([sys.executable, "-c", PARENT], stdout=subprocess.PIPE) as parent:
        worker = int(parent.stdout.readline())
        time.sleep(0.1)
        parent.kill()
    assert has_ended(worker)


def test_a_worker_can_start_one_of_its_own():
    inner = Worker({"parent": os.getppid})
    outer = Worker({"both": lambda: (os.getpid(), inner.call(act, "parent", timeout=20))})
    try:
        own, parent_of_inner = outer.call(act, "both", timeout=30)
    finally:
        outer.stop()
    assert own == parent_of_inner
