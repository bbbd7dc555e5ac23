def assert_green(result):
    """Of what `train` returned."""
    check = result["checkpoint_check"]
    assert check["ok"] and check["complete"], check
