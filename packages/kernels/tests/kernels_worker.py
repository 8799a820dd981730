"""Runs a test's body in a helper process.

TRITON_INTERPRET is read when triton is imported. The interpreter needs it set and the compiler
needs it unset, and other packages' tests in this process should see neither.
"""

import functools
import importlib.util
import multiprocessing
import os
import traceback
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import pytest

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs triton")


def slow_except(cases, *quick):
    """As parameters, of which only those at the indices `quick` are in the default suite."""
    kept = {index % len(cases) for index in quick}
    marks = [[] if index in kept else [pytest.mark.slow] for index in range(len(cases))]
    return [pytest.param(case, marks=mark) for case, mark in zip(cases, marks, strict=True)]


def interpreted(test):
    return _elsewhere(test, interpret=True)


def compiling(test):
    return _elsewhere(test, interpret=False)


def _elsewhere(test, interpret):
    @functools.wraps(test)
    def wrapper(**arguments):
        try:
            call = _pool(interpret).submit(
                _run, test.__code__.co_filename, test.__name__, arguments
            )
            failure = call.result()
        except BrokenProcessPool:
            _pool.cache_clear()
            raise
        if failure:
            pytest.fail(failure, pytrace=False)

    return needs_triton(wrapper)


@functools.cache
def _pool(interpret):
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _prepare, (interpret,))


def _prepare(interpret):
    os.environ["TRITON_INTERPRET"] = str(int(interpret))


@functools.cache
def _load(path):
    spec = importlib.util.spec_from_file_location("test_module", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _run(path, name, arguments):
    try:
        getattr(_load(path), name).__wrapped__(**arguments)
    except (Exception, pytest.fail.Exception):
        return traceback.format_exc()
    return ""
