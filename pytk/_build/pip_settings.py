"""The user's pip index settings. pip cannot be asked: an isolated build cannot import it."""

import configparser
import os
import sys
from pathlib import Path

from .files import BuildError


def _config_files() -> list[Path]:
    """In pip's order: later files win."""
    named = os.environ.get("PIP_CONFIG_FILE")
    if named == os.devnull:
        return []
    system = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)
    files = [Path(folder, "pip/pip.conf") for folder in system] + [Path("/etc/pip.conf")]
    if not (named and Path(named).exists()):
        user = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
        files += [Path(os.path.expanduser("~/.pip/pip.conf")), Path(user, "pip/pip.conf")]
    files.append(Path(sys.prefix, "pip.conf"))
    return [*files, Path(named)] if named else files


def pip_settings() -> dict[str, str]:
    """Options by their long names, such as `index-url`, as `pip install` would see them."""
    sections: dict[str, dict[str, str]] = {"global": {}, "install": {}}
    for path in _config_files():
        parser = configparser.RawConfigParser()
        try:
            parser.read(path, encoding="utf-8-sig")
        except (configparser.Error, UnicodeError) as error:
            raise BuildError(f"cannot read pip's settings in {path}: {error}") from None
        for name in filter(parser.has_section, sections):
            sections[name] |= {key.replace("_", "-"): value for key, value in parser.items(name) if value}
    environment = {
        key.removeprefix("PIP_").lower().replace("_", "-"): value
        for key, value in os.environ.items()
        if key.startswith("PIP_") and value
    }
    return sections["global"] | sections["install"] | environment
