"""A pytest plugin that prints each failure as it happens, so that a run that is killed loses no traceback."""


def pytest_runtest_logreport(report):
    if report.failed:
        print(f"\n\nFailure in {report.nodeid}\n{report.longreprtext}\n", flush=True)


pytest_collectreport = pytest_runtest_logreport
