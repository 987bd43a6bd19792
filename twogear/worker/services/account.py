"""The account that runs Postgres, which refuses to run as root."""

import os
import pwd
import stat
import sys
from pathlib import Path

from twogear.engine.errors import Unavailable


def _stand_in() -> pwd.struct_passwd | None:
    if os.geteuid() != 0:
        return None
    try:
        return pwd.getpwnam("nobody")
    except KeyError:
        raise Unavailable(
            "Postgres refuses to run as root, and there is no user `nobody` to run it as. "
            "Run twogear as an ordinary user, or set TWOGEAR_DATABASE_URL."
        ) from None


def hand_over(path: Path) -> None:
    """Gives Postgres's account a file or folder of ours, with all that it holds."""
    if not (user := _stand_in()) or path.stat().st_uid == user.pw_uid:
        return
    try:
        for each in (*path.rglob("*"), path):  # The top last: it marks the work as done.
            os.chown(each, user.pw_uid, user.pw_gid, follow_symlinks=False)
    except OSError as error:
        raise Unavailable(
            f"Postgres refuses to run as root, and {path} cannot be given to `nobody` ({error.strerror}). "
            "Run twogear as an ordinary user, or set TWOGEAR_DATABASE_URL."
        ) from None


def command_for(program: Path, data: Path) -> list[str]:
    """The start of a command that runs `program` under Postgres's account, able to reach `data`."""
    if not (user := _stand_in()):
        return [str(program)]
    on_the_way = (*data.parents, program, *program.parents)
    closed = next((str(path) for path in on_the_way if not path.stat().st_mode & stat.S_IXOTH), "")
    script = Path(__file__).with_name("leave_root.py")
    return [sys.executable, "-IS", str(script), str(user.pw_uid), str(user.pw_gid), closed, str(program)]
