import time


def wait_until(condition, timeout=20.0, what=None, interval=0.01):
    """Polls until `condition()` is true and returns its value; fails the test after `timeout`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            code = getattr(condition, "__code__", None)
            where = f"the condition at {code.co_filename}:{code.co_firstlineno}" if code else None
            raise AssertionError(f"waited {timeout:g} s for {what or where or condition}")
        time.sleep(interval)
    return value
