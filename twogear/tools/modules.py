"""Imports a user's module by its path."""

import hashlib
import importlib
import sys
import traceback
from pathlib import Path
from types import ModuleType

from twogear.engine.errors import ConfigError

_siblings: dict[str, Path] = {}
"""The folder of each module that a tool module imported from beside itself. As global as sys.modules."""


def import_file(path: Path) -> ModuleType:
    """Runs the file under a name of its own, so that two agents may each have a tools.py."""
    path = path.resolve()
    try:
        source = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}. Correct the path under `python`") from None
    module = ModuleType(f"twogear_tools_{hashlib.sha256(bytes(path)).hexdigest()[:12]}")
    module.__file__ = str(path)
    folder = path.parent
    _forget_siblings_outside(folder)
    known = set(sys.modules)
    sys.modules[module.__name__] = module  # Dataclasses and pydantic look their module up.
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        del sys.modules[module.__name__]
        raise ConfigError(_explain(error, path)) from None
    finally:
        # Last from now on: imports inside functions still work, and shadow no library.
        sys.path.remove(str(folder))
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
        _siblings.update({name: folder for name in set(sys.modules) - known if _is_from(folder, name)})
    return module


def _is_from(folder: Path, name: str) -> bool:
    top = name.partition(".")[0]
    attributes = getattr(sys.modules.get(top), "__dict__", {})
    places = [attributes.get("__file__"), *attributes.get("__path__", ())]
    return str(folder / f"{top}.py") in places or str(folder / top) in places


def _forget_siblings_outside(folder: Path) -> None:
    """Otherwise a second agent's `import database` would get the first agent's."""
    for name, home in list(_siblings.items()):
        top = name.partition(".")[0]
        if home != folder and ((folder / f"{top}.py").is_file() or (folder / top).is_dir()):
            sys.modules.pop(name, None)
            del _siblings[name]


def _explain(error: BaseException, path: Path) -> str:
    if isinstance(error, SyntaxError):
        return f"{error.filename or path}:{error.lineno or 1}: {error.msg}. Correct the syntax"
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if Path(frame.filename) == path
        or (Path(frame.filename).parent == path.parent and frame.filename != __file__)
    ]
    place = f"{frames[-1].filename}:{frames[-1].lineno}" if frames else path
    if isinstance(error, ConfigError):
        return f"{place}: {error}"
    if isinstance(error, ModuleNotFoundError):
        return f"{place}: {error}. Install it beside twogear, or correct the import"
    return f"{place}: importing it raised {type(error).__name__}: {error}. Correct the module"
