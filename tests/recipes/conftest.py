import os
import socket
import sys

import pytest

from tests.backends import HAS_GPU

# The libraries read these when they are imported.
os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", USE_HUB_KERNELS="0")


@pytest.fixture(autouse=True)
def _offline_in_a_folder_of_its_own(tmp_path, monkeypatch):
    for name in ("connect", "connect_ex"):
        monkeypatch.setattr(socket.socket, name, lambda _, address: pytest.fail(f"connects to {address}"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, sys.path)))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def on_cpu_kernels(built):
    """For tests whose ranks each run the kernels."""
    if HAS_GPU:
        pytest.skip("its ranks use the emulator")
