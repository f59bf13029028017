"""Fill the kernel cache with the kernels that eager code commonly needs."""

import argparse
import importlib.util
import os
import sys
import tempfile
from pathlib import Path

import adjoin as aj
from adjoin.backend import DiskCache
from adjoin.commands import common_ops
from adjoin.core import plugins


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("device")
    parser.add_argument(
        "--arch", action="append", help="hardware that need not be here, such as sm_80; may be repeated"
    )
    parser.add_argument("--cache", type=Path, help="the folder to fill, in place of $ADJOIN_CACHE")


def run(arguments: argparse.Namespace) -> int:
    if arguments.cache:
        os.environ["ADJOIN_CACHE"] = str(arguments.cache)
    folder = DiskCache.root()
    try:  # the cache itself keeps quiet about a folder that it cannot write
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        sys.exit(f"cannot write to {folder}: {error.strerror}")
    for device in [_open(arguments.device, arch) for arch in arguments.arch or [None]]:
        before = _files(folder)
        with device:
            common_ops.run()
            if importlib.util.find_spec("adjoin.nn"):
                importlib.import_module("adjoin.commands.common_models").run()
        device.synchronize()
        added = _files(folder) - before
        size = sum(path.stat().st_size for path in added)
        target = f"{device} ({device.backend.hardware})" if device.backend.hardware else device
        print(f"{target}: added {len(added)} files, {size / 1e6:.1f} MB, to {folder}")
    return 0


def _open(name: str, arch: str | None) -> aj.Device:
    if arch is None:
        try:
            return aj.device(name)
        except aj.DeviceError as error:
            if name not in plugins.installed():
                raise
            sys.exit(f"{error}\nTo compile for hardware that is not here, name it with --arch.")
    return aj.Device(name, plugins.start(name.partition(":")[0], arch=arch))


def _files(folder: Path) -> set[Path]:
    return set(folder.glob("*/*"))
