"""Keeps every test in this repository repeatable, on loopback, and away from the user's caches."""

import socket
import tempfile
from pathlib import Path

import pytest
from hypothesis.internal.conjecture import providers

pytest_plugins = ["pytester"]

LOOPBACK = (None, "", "localhost", "127.0.0.1", "::1")


def pytest_configure(config):
    if config.getoption("--tfmcert-suite") != "quick":  # the full suites are meant to download
        return
    home, patch = tempfile.TemporaryDirectory(prefix="tfmcert-tests-"), pytest.MonkeyPatch()
    config.add_cleanup(home.cleanup)
    config.add_cleanup(patch.undo)
    for variable in ("HF_HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "OPENML_CACHE_DIR"):
        patch.setenv(variable, home.name)
    patch.setenv("HF_HUB_OFFLINE", "1")
    Path(home.name, "openml").mkdir()
    Path(home.name, "openml", "config").write_text("connection_n_retries=1\n")

    # Hypothesis mixes in constants from whichever modules are loaded, so even derandomized tests would draw by the
    # order in which a worker happened to get its tests.
    patch.setattr(providers, "_get_local_constants", lambda: providers._local_constants)

    look_up = socket.getaddrinfo

    def only_loopback(host, *args, **kwargs):
        if host not in LOOPBACK:
            raise socket.gaierror(socket.EAI_NONAME, f"the tests may not reach {host}")
        return look_up(host, *args, **kwargs)

    patch.setattr(socket, "getaddrinfo", only_loopback)
