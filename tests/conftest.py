"""Spares every test costs that prove nothing."""

import gc
import os
import tempfile
from pathlib import Path

import pytest


def pytest_configure(config):
    startup = str(Path(__file__).with_name("startup"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [startup, os.getenv("PYTHONPATH")]))

    # JAX compiles each program once. It reads these variables on import, in child processes too.
    compiled = tempfile.TemporaryDirectory(prefix="jax-")
    config.add_cleanup(compiled.cleanup)
    os.environ.update(JAX_COMPILATION_CACHE_DIR=compiled.name, JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting imports every framework. A garbage collection would take a second to go through all their objects."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="module", autouse=True)
def _frozen_imports():
    """Does the same for what earlier tests have imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _no_wait_for_the_disk():
    """Only a power cut could tell the difference. New interpreters still sync, and tests of syncing watch the calls."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", os.fstat)
        yield


@pytest.fixture(scope="module")
def quick_compilation():
    """For small JAX models, which spend their time in the compiler. Not for tests that compare two programs' bits."""
    jax = pytest.importorskip("jax")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
