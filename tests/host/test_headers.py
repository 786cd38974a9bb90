"""Both routes to ThunderKittens end at one digest, and the download follows pip's settings."""

import os
import shutil

import pytest

from pytk._build import thunderkittens
from pytk._build.files import THUNDERKITTENS, BuildError
from pytk._build.pip_settings import pip_settings


@pytest.fixture(autouse=True)
def no_pip_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)


def test_the_shipped_headers_are_the_pinned_ones():
    assert thunderkittens.is_pinned(THUNDERKITTENS)


def test_a_checked_out_submodule_is_used_only_unchanged(tmp_path):
    submodule = shutil.copytree(THUNDERKITTENS, tmp_path / "thunderkittens")
    assert tmp_path / "copy/LICENSE" in thunderkittens.provide(tmp_path, tmp_path / "copy")
    with (submodule / "include/kittens.cuh").open("a") as header:
        header.write("// edited")
    with pytest.raises(BuildError, match="does not hold ThunderKittens"):
        thunderkittens.provide(tmp_path, tmp_path / "copy")


@pytest.mark.parametrize(("offered", "message"), [(False, "do not offer it"), (True, "SHA-256")])
def test_a_missing_or_forged_archive_is_refused(tmp_path, monkeypatch, offered, message):
    if offered:
        (tmp_path / "vsa-0.0.3.tar.gz").write_bytes(b"something else")
    settings = {"CONFIG_FILE": os.devnull, "NO_INDEX": "1", "FIND_LINKS": str(tmp_path)}
    for name, value in settings.items():
        monkeypatch.setenv(f"PIP_{name}", value)
    with pytest.raises(BuildError, match=f"{message}.*git submodule update"):
        thunderkittens.provide(tmp_path, tmp_path / "copy")


def test_pip_settings_follow_pips_precedence(tmp_path, monkeypatch):
    config = tmp_path / "pip.conf"
    text = "\ufeff[install]\r\nindex_url = install%20\r\n[global]\r\nindex-url = global\r\ntimeout = 5\r\n"
    config.write_text(text, encoding="utf-8")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(config))
    assert (pip_settings()["index-url"], pip_settings()["timeout"]) == ("install%20", "5")
    monkeypatch.setenv("PIP_INDEX_URL", "environment")
    assert pip_settings()["index-url"] == "environment"
    config.write_text("no section")
    with pytest.raises(BuildError, match=r"pip\.conf"):
        pip_settings()
