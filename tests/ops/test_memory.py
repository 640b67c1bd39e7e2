import platform
import subprocess
import sys

import pytest

from recmodels import UserError
from recmodels.ops import memory
from recmodels.ops.memory import CPU, free_bytes, require_memory


def test_a_job_too_large_is_refused_with_its_estimate():
    with pytest.raises(UserError, match=r"Big needs about 1,048,576.0 GB on cpu.*Lower it"):
        require_memory(2**50, CPU, "Big", "Lower it.")


@pytest.mark.parametrize(
    ("entry", "folder", "files"),
    [
        ("0::/job/step", "job", ["memory.max", "memory.current", "inactive_file"]),
        (
            "4:memory:/hidden",
            "memory",
            ["memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"],
        ),
    ],
)
def test_a_containers_limit_counts_less_what_it_uses(monkeypatch, tmp_path, entry, folder, files):
    (tmp_path / folder).mkdir()
    for name, text in (files[0], "5000"), (files[1], "3000"), ("memory.stat", f"{files[2]} 400"):
        (tmp_path / folder / name).write_text(text + "\n")
    (tmp_path / "own").write_text(f"5:pids:/\n{entry}\n")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "own")
    assert free_bytes(CPU) == 2400


@pytest.mark.skipif(sys.platform != "linux", reason="the limit is read on Linux")
def test_the_limit_of_ulimit_counts():
    script = """
import psutil, resource
from recmodels.ops.memory import CPU, free_bytes
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**26, -1))
print(free_bytes(CPU))"""
    assert 2**25 < int(subprocess.check_output([sys.executable, "-c", script])) <= 2**26


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the setting is glibc's")
def test_freed_memory_is_kept_only_for_as_long_as_asked():
    script = """
import psutil, torch
from recmodels.ops.memory import keeping_freed_memory
def megabytes():
    return psutil.Process().memory_info().rss // 2**20
start = megabytes()
with keeping_freed_memory():
    torch.ones(50 * 2**20)
    print(megabytes() - start)
torch.ones(50 * 2**20)
print(megabytes() - start)
"""
    during, after = map(int, subprocess.check_output([sys.executable, "-c", script]).split())
    assert during > 190
    assert after < 50
