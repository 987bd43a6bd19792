"""A script: `download.py SPEC PREFIX SCRATCH` installs a package, or prints why not and exits 1."""

import asyncio
import os
import signal
import sys
from pathlib import Path

import rattler


async def install(spec: str, prefix: Path, scratch: Path) -> None:
    records = await rattler.solve(
        ["conda-forge"],
        [spec],
        gateway=rattler.Gateway(cache_dir=scratch / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    megabytes = sum(record.size or 0 for record in records) / 1e6
    print(f"  {megabytes:.0f} MB to fetch", file=sys.stderr)
    await rattler.install(records, prefix, cache_dir=scratch / "packages", show_progress=sys.stderr.isatty())


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    spec, prefix, scratch = sys.argv[1:]
    status = 0
    try:
        asyncio.run(install(spec, Path(prefix), Path(scratch)))
    except Exception as error:  # rattler's errors share no narrower base.
        print(" ".join(str(error).split())[:400], flush=True)
        status = 1
    # rattler's native threads may still be running, and must not meet a half-finalized interpreter.
    os._exit(status)


if __name__ == "__main__":
    main()
