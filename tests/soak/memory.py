import re
from pathlib import Path


def megabytes(process, peak=False):
    """Resident memory, now or at its highest so far, from Linux's /proc."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(rf"{'VmHWM' if peak else 'VmRSS'}:\s*(\d+)", status)[1]) / 1024
