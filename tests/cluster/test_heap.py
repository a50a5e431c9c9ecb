import platform
import subprocess
import sys

import pytest

PROGRAM = """
import asyncio, psutil
from sdcp.cluster.single import keep_heap_trimmed

def transfer():
    bytes(16 << 20)  # once it is freed, glibc takes smaller blocks from a heap
    return len([b"x" * (2 << 20) for _ in range(12)])

async def main():
    keep_heap_trimmed(0.01)
    before = psutil.Process().memory_info().rss
    await asyncio.to_thread(transfer)
    await asyncio.sleep(0.05)
    print(psutil.Process().memory_info().rss - before)

asyncio.run(main())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators differ")
@pytest.mark.full
def test_pages_that_a_thread_has_freed_go_back_to_the_system():
    def kept(program):
        return int(subprocess.check_output([sys.executable, "-c", program]))

    assert kept(PROGRAM) < 4 << 20 < kept(PROGRAM.replace("keep_heap_trimmed(0.01)", "pass"))
