def assert_green(result):
    """Of what `train` returned."""
    check = result["checkpoint_check"]
    assert check["ok"] and check["complete"], check


def assert_passed(report):
    assert report.ok and report.complete, report
