import platform
import subprocess
import sys

import pytest

PROGRAM = """
import resource, torch, firesteel
compiled, x = firesteel.compile(lambda x: x.sin(), strict=True), torch.ones(1 << 16)
torch.testing.assert_close(compiled(x), x.sin())
assert firesteel.report().to_dict()["kernels"]

def page_faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    [bytearray(8 << 20) for _ in range(4)]
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

print(min(page_faults() for _ in range(4)))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the limit is glibc's")
def test_results_of_some_megabytes_need_no_new_pages_at_each_call():
    assert int(subprocess.check_output([sys.executable, "-c", PROGRAM], text=True)) < 100
