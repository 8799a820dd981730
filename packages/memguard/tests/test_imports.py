"""An import that fails says what failed."""

import os
import re

import pytest
from memguard_kit import SOURCE, python

import memguard
from memguard._common.errors import require
from memguard.hf_compat import explained


@pytest.fixture
def package(tmp_path, monkeypatch):
    def write(source):
        (tmp_path / "fragile_lib").mkdir()
        (tmp_path / "fragile_lib" / "__init__.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)

    return write


def test_a_package_that_is_absent():
    with pytest.raises(memguard.InputError, match=r"pip install fragile-lib$"):
        require("fragile_lib.part", "This")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import absent_helper", "No module named 'absent_helper'"),
        ("from json import gone", "cannot import name 'gone'"),
        ("raise OSError('libcudart.so.12: cannot open')", "OSError: libcudart.so.12"),
        ("raise ImportError('Could not import') from KeyError('nms')", "Could not import"),
    ],
)
def test_a_package_that_is_installed_and_broken(package, source, cause):
    package(source)
    with pytest.raises(memguard.InputError, match=f"is installed.*{re.escape(cause)}") as refusal:
        require("fragile_lib", "This")
    assert "pip install" not in str(refusal.value)


def test_a_lazy_import_is_not_blamed_on_the_models_files(package):
    def load():
        try:
            import fragile_lib  # noqa: F401
        except RuntimeError as error:  # as transformers' lazy modules do
            raise ModuleNotFoundError("Could not import module 'LlamaForCausalLM'.") from error

    package("raise RuntimeError('operator torchvision::nms does not exist')")
    cause = "Importing fragile_lib failed .*torchvision::nms"
    with pytest.raises(memguard.InputError, match=cause), explained("tuned", "model"):
        load()


def test_the_command_line_names_a_broken_dependency(model_folder, data_file, tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('libcudnn.so.9: cannot open')")
    arguments = ["-m", "memguard", "audit", model_folder, data_file, "--out", tmp_path / "out"]
    result = python(*arguments, PYTHONPATH=f"{tmp_path}{os.pathsep}{SOURCE}")
    assert result.returncode == 2
    assert "Importing torch failed (OSError: libcudnn.so.9" in result.stderr
