"""A script: `leave_root.py UID GID CLOSED COMMAND...` runs a command as another user.

CLOSED names a folder on the command's way that the user may not enter, or is empty. Such a folder is
never loosened: the command keeps one Linux capability instead, the weakest that lets it through.
"""

import ctypes
import os
import sys

_PR_SET_SECUREBITS, _SECBIT_NO_SETUID_FIXUP = 28, 4
_PR_SET_NO_NEW_PRIVS = 38
_PR_CAP_AMBIENT, _PR_CAP_AMBIENT_RAISE = 47, 2
_CAP_DAC_OVERRIDE, _CAP_DAC_READ_SEARCH = 1, 2
_CAPABILITY_VERSION_3 = 0x20080522


def _become(uid: int, gid: int) -> None:
    os.setgroups([])
    os.setgid(gid)
    os.setuid(uid)


def _become_with_passage(uid: int, gid: int) -> None:
    if sys.platform != "linux":
        raise OSError("only Linux can let it through")
    libc = ctypes.CDLL(None, use_errno=True)

    def check(result: int) -> None:
        if result:
            raise OSError(os.strerror(ctypes.get_errno()))

    def prctl(*arguments: int) -> None:
        check(libc.prctl(*map(ctypes.c_ulong, (*arguments, 0, 0, 0)[:5])))

    header = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0)
    held = (ctypes.c_uint32 * 6)()  # Effective, permitted and inheritable: low words, then high.
    check(libc.capget(header, held))
    # Containers are usually given only the stronger of the two.
    capability = _CAP_DAC_READ_SEARCH if held[1] & 1 << _CAP_DAC_READ_SEARCH else _CAP_DAC_OVERRIDE
    # Without this bit, setuid drops the capability, and access(2), which Postgres uses, ignores it.
    prctl(_PR_SET_SECUREBITS, _SECBIT_NO_SETUID_FIXUP)
    _become(uid, gid)
    check(libc.capset(header, (ctypes.c_uint32 * 6)(*[1 << capability] * 3)))
    prctl(_PR_CAP_AMBIENT, _PR_CAP_AMBIENT_RAISE, capability)
    prctl(_PR_SET_NO_NEW_PRIVS, 1)


def main() -> None:
    uid, gid, closed, *command = sys.argv[1:]
    try:
        (_become_with_passage if closed else _become)(int(uid), int(gid))
        os.execv(command[0], command)
    except OSError as error:
        obstacle = f"`nobody` may not enter {closed}" if closed else "it cannot be run as `nobody`"
        sys.exit(
            f"Postgres refuses to run as root, and {obstacle} ({error}).\n"
            "Run twogear as an ordinary user, or set TWOGEAR_HOME and TWOGEAR_CACHE to folders "
            "that every user may enter."
        )


if __name__ == "__main__":
    main()
