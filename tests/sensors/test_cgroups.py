import os

import pytest

from otel_train.sensors.cgroups import Limits

MB = 10**6
SLURM = {
    "proc/self/cgroup": "0::/slurm/job_7/step_0\n",
    "sys/fs/cgroup/slurm/job_7/step_0/memory.max": "max\n",
    "sys/fs/cgroup/slurm/job_7/step_0/cpu.max": "max 100000\n",
    "sys/fs/cgroup/slurm/job_7/memory.max": f"{100 * MB}\n",
    "sys/fs/cgroup/slurm/job_7/memory.current": f"{90 * MB}\n",
    "sys/fs/cgroup/slurm/job_7/memory.stat": f"anon 1\nactive_file {5 * MB}\ninactive_file {MB}\n",
    "sys/fs/cgroup/slurm/job_7/cpu.max": "50000 100000\n",
}
DOCKER_V1 = {
    "proc/self/cgroup": "5:memory:/docker/abc\n4:cpu,cpuacct:/docker/abc\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{100 * MB}\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": f"{90 * MB}\n",
    "sys/fs/cgroup/memory/memory.stat": f"inactive_file 9\ntotal_inactive_file {6 * MB}\n",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "50000\n",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
}


def limits(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return Limits(root)


@pytest.mark.parametrize("files", [SLURM, DOCKER_V1])
def test_a_groups_limits_count_and_its_cache_is_free(tmp_path, files):
    found = limits(tmp_path, files)
    assert (found.free_bytes(), found.cores()) == (16 * MB, 0.5)


def test_without_a_limit_the_machine_counts(tmp_path):
    unlimited = {
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "9223372036854771712\n",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "-1\n",
    }
    for found in (Limits(tmp_path), limits(tmp_path, DOCKER_V1 | unlimited)):
        assert found.free_bytes() > 100 * MB
        assert 1 <= found.cores() <= os.cpu_count()
