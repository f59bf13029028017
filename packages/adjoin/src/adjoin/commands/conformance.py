"""Run the conformance suite on a device, and report op by op."""

import argparse
import importlib.util
import os
import sys
import tempfile

import adjoin as aj


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("device")
    parser.add_argument("ops", nargs="*", metavar="op", help="only these ops, or lines of the report")
    parser.add_argument(
        "--quick", action="store_true", help="leave out the samples of a vendor library's size"
    )
    parser.add_argument("-v", "--verbose", action="store_true", help="show each failure's traceback")


def run(arguments: argparse.Namespace) -> int:
    if importlib.util.find_spec("pytest") is None:
        sys.exit("the conformance suite needs pytest: pip install pytest")
    import pytest

    from adjoin.testing.report import Report

    report = Report(arguments.ops, arguments.quick, arguments.verbose)
    with tempfile.TemporaryDirectory() as folder:
        os.environ.setdefault("ADJOIN_CACHE", folder)
        device = aj.device(arguments.device)
        if not device.has_data:
            sys.exit(f"{device} computes nothing, so there is nothing to check")
        # No settings or plug-ins from wherever this is run.
        os.environ.update(PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTEST_ADDOPTS="")
        isolated = [
            "-c",
            os.devnull,
            f"--rootdir={folder}",
            "--noconftest",
            "-pno:cacheprovider",
            "-pno:terminal",
        ]
        suite = ["-padjoin.testing.plugin", "--pyargs", "adjoin.testing", f"--device={device}"]
        return int(pytest.main([*isolated, *suite], plugins=[report]))
