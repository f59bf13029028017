"""The pytest plug-in behind `python -m adjoin conformance`: it runs op by op, and prints a line for each."""

import difflib
import re
import textwrap
from collections import Counter
from collections.abc import Generator, Sequence
from typing import Any

import pytest

import adjoin as aj
from adjoin.testing.samples import Case

_OUTCOMES = {"passed": "passed", "failed": "failed", "skipped": "unsupported"}
"""pytest's words, and ours."""


def _case(item: pytest.Item) -> Case | None:
    return item.callspec.params.get("case") if hasattr(item, "callspec") else None


def _topic(item: pytest.Item) -> str:
    """The op that a test is about, or else its own name."""
    case = _case(item)
    return case.row.name if case else item.name.partition("[")[0].removeprefix("test_")


def _is_large(item: pytest.Item) -> bool:
    case = _case(item)
    return case.sample.large if case else item.get_closest_marker("large") is not None


class Report:
    def __init__(self, ops: Sequence[str], quick: bool, verbose: bool) -> None:
        self.ops, self.quick, self.verbose = ops, quick, verbose
        self.totals: Counter[str] = Counter()
        self.failing: list[str] = []
        self.outcomes: dict[pytest.Item, str] = {}
        """Those of the current op's tests."""
        self.failures: list[str] = []
        self.lacks: dict[str, None] = {}

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            print(report.longreprtext)

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        topics = {*map(_topic, items)}
        for op in self.ops:
            if op not in topics:
                near = ", ".join(difflib.get_close_matches(op, topics, cutoff=0))
                raise pytest.UsageError(f"the suite has no op {op!r}; the nearest are {near}")
        items[:] = [
            item
            for item in sorted(items, key=lambda item: (_case(item) is None, _topic(item)))
            if _topic(item) in (self.ops or topics)
            and not (self.quick and _is_large(item))
            and not item.name.startswith("test_meta_device")  # it would pass whatever the device does
        ]
        print(f"{'passed':>7}{'failed':>8}{'unsupported':>13}  op")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        error = call.excinfo.value if call.excinfo else None
        if isinstance(error, aj.UnsupportedError | pytest.skip.Exception):
            report.outcome = "skipped"
            found = re.search(r"has (no \w+)|cannot run (\w+ on \w+)", str(error))
            self.lacks[(found[1] or f"no {found[2]}") if found else str(error)] = None
        elif error is not None:
            brief = textwrap.shorten(f"{type(error).__name__}: {error}", 300)
            self.failures.append(
                f"{item.name}\n{report.longreprtext}" if self.verbose else f"{item.name}: {brief}"
            )
        if self.outcomes.get(item, "passed") == "passed" or report.failed:
            self.outcomes[item] = report.outcome
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, Any, Any]:
        result = yield
        if nextitem is None or _topic(nextitem) != _topic(item):
            self._finish(_topic(item))
        return result

    def _finish(self, topic: str) -> None:
        counts = Counter(self.outcomes.values())
        self.totals += counts
        self.failing += [topic] * bool(self.failures)
        passed, failed, unsupported = (counts[outcome] or "." for outcome in _OUTCOMES)
        lacks = f"  ({', '.join(sorted(self.lacks)).replace(', no ', ', ')})" if self.lacks else ""
        print(f"{passed:>7}{failed:>8}{unsupported:>13}  {topic}{lacks}", flush=True)
        for failure in self.failures[: None if self.verbose else 1]:
            print(textwrap.indent(failure, " " * 4), flush=True)
        self.outcomes, self.failures, self.lacks = {}, [], {}

    def pytest_sessionfinish(self) -> None:
        if self.totals:
            print("\n" + ", ".join(f"{self.totals[theirs]} {ours}" for theirs, ours in _OUTCOMES.items()))
        if self.failing:
            print(textwrap.fill(f"To see why, name the ops and add -v: {' '.join(self.failing)}", 110))
