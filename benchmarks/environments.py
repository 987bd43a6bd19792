"""Virtual environments for what Twogear is compared with, whose requirements must not mix with ours."""

import fcntl
import hashlib
import io
import subprocess
import sys
import tarfile
from collections.abc import Sequence
from pathlib import Path

from twogear.engine.errors import ConfigError
from twogear.settings import read_settings


def python_with(name: str, requirements: Sequence[str]) -> Path:
    """The interpreter of an environment that holds these pinned requirements. It is built once, in the cache."""
    recipe = "\n".join([sys.version, sys.base_prefix, *sorted(requirements)])
    digest = hashlib.sha256(recipe.encode()).hexdigest()[:12]
    home = read_settings().cache.expanduser().resolve() / "benchmarks" / f"{name}-{digest}"
    python, finished = home / "bin" / "python", home / "installed"
    home.parent.mkdir(parents=True, exist_ok=True)
    with (home.parent / f"{home.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not finished.exists():
            print(f"Installing {', '.join(requirements)} in {home}", file=sys.stderr)
            # `--clear` removes whatever an interrupted installation left.
            _run(sys.executable, "-m", "venv", "--clear", home)
            _run(python, "-I", "-m", "pip", "install", "--disable-pip-version-check", *requirements)
            finished.write_text(recipe, encoding="utf-8")
    return python


def source_at(commit: str) -> Path:
    """A folder that holds the package as it was at this commit of the clone."""
    home = read_settings().cache.expanduser().resolve() / "benchmarks" / commit
    if not (home / "finished").exists():
        done = subprocess.run(
            ["git", "archive", commit, "twogear"], cwd=Path(__file__).parents[1], capture_output=True
        )
        if done.returncode:
            raise ConfigError(f"This clone lacks the commit {commit}. Run `git fetch --unshallow`.")
        with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
            archive.extractall(home, filter="data")
        (home / "finished").touch()
    return home


def _run(*command: str | Path) -> None:
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        raise RuntimeError(f"The environment could not be built:\n{done.stdout[-3000:]}")
