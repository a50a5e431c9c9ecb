from types import SimpleNamespace

import psutil
import pytest

from sdcp.cluster import kv_budget
from sdcp.memory import free_host_bytes

GB = 10**9
V1 = {
    "limit": "memory.limit_in_bytes",
    "use": "memory.usage_in_bytes",
    "cache": "total_inactive_file",
}
V2 = {"limit": "memory.max", "use": "memory.current", "cache": "inactive_file"}


@pytest.mark.parametrize(
    ("line", "names", "groups", "free"),
    [
        ("0::/a/b", V2, {"a/b": 4}, 3),
        ("0::/a/b", V2, {"a/b": "max", "a": 6}, 5),
        ("0::/", V2, {"": "max"}, 100),
        ("4:memory:/a", V1, {"memory/a": 4, "memory": 10**9}, 3),
        ("4:memory:/docker/a", V1, {"memory": 8}, 7),
        ("3:cpu,cpuacct:/a", V1, {"memory/a": 4}, 100),
    ],
)
def test_free_memory_is_within_every_control_group(
    tmp_path, monkeypatch, line, names, groups, free
):
    """The files are copies of the kernel's, for groups that use 2 GB, half of it as cache."""
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100 * GB))
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"{line}\n")
    for group, limit in groups.items():
        (folder := tmp_path / "sys/fs/cgroup" / group).mkdir(parents=True, exist_ok=True)
        (folder / names["limit"]).write_text(f"{limit if limit == 'max' else limit * GB}\n")
        (folder / names["use"]).write_text(f"{2 * GB}\n")
        (folder / "memory.stat").write_text(f"anon {GB}\n{names['cache']} {GB}\n")
    assert free_host_bytes(tmp_path) == free * GB


@pytest.fixture
def free(monkeypatch):
    monkeypatch.setattr(kv_budget, "free_host_bytes", lambda: 79 * GB)


def test_the_engines_of_serve_divide_one_budget(free):
    engines = [("drafter", GB), ("verifier", 4 * GB), ("verifier", 4 * GB)]
    assert kv_budget.divide(None, engines) == [6 * GB, 18 * GB, 18 * GB]
    assert kv_budget.divide(7 * GB, engines) == [GB, 3 * GB, 3 * GB]


def test_engines_that_start_by_themselves_stay_within_it_and_give_theirs_back(tmp_path):
    (tmp_path / "dead.json").write_text("{}")
    with kv_budget.claim(tmp_path, "drafter", 12 * GB, GB) as first:
        with kv_budget.claim(tmp_path, "verifier", 12 * GB, GB) as second:
            assert (first, second) == (4 * GB, 6 * GB)
        with kv_budget.claim(tmp_path, "verifier", 12 * GB, GB) as again:
            assert again == second
    assert not list(tmp_path.glob("*.json"))


def test_an_engine_without_a_state_folder_starts_all_the_same(tmp_path, caplog):
    (tmp_path / "file").touch()
    with kv_budget.claim(tmp_path / "file/kv", "verifier", 12 * GB, GB) as taken:
        assert taken == 9 * GB and "as if alone" in caplog.text
