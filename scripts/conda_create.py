"""Usage: conda_create.py PREFIX PACKAGE

Installs PACKAGE from conda-forge into PREFIX, as `conda create` would.
"""

import asyncio
import os
import sys

import rattler


async def create(prefix: str, package: str) -> None:
    machine = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], [package], virtual_packages=machine)
    await rattler.install(records, prefix, show_progress=False)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    asyncio.run(create(sys.argv[1], sys.argv[2]))
    # Skip Python's shutdown. One of rattler's threads may still be calling into the interpreter,
    # and then aborts the process although the package is installed.
    os._exit(0)
