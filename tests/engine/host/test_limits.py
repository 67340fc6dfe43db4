"""Limits on the job's own control group, or on one above it, are respected."""

import pytest

from adasto.engine.host import limits

LAYOUTS = {
    "v2": {
        "membership": "0::/slurm/job_7/step_0\n",
        "slurm/job_7/step_0/memory.max": "max\n",
        "slurm/job_7/step_0/cpu.max": "max 100000\n",
        "slurm/job_7/memory.max": "5000000\n",
        "slurm/job_7/memory.stat": "anon 2000000\nfile 2500000\n",
        "slurm/job_7/cpu.max": "250000 100000\n",
    },
    "v1": {
        "membership": "4:memory:/slurm/job_7\n2:cpu,cpuacct:/slurm/job_7\n1:name=systemd:/\n",
        "memory/memory.limit_in_bytes": "9223372036854771712\n",
        "memory/slurm/job_7/memory.limit_in_bytes": "5000000\n",
        "memory/slurm/job_7/memory.stat": "total_cache 2500000\ntotal_rss 2000000\n",
        "cpu,cpuacct/cpu.cfs_quota_us": "-1\n",
        "cpu,cpuacct/cpu.cfs_period_us": "100000\n",
        "cpu,cpuacct/slurm/job_7/cpu.cfs_quota_us": "250000\n",
        "cpu,cpuacct/slurm/job_7/cpu.cfs_period_us": "100000\n",
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_jobs_limits(monkeypatch, tmp_path, layout):
    for name, text in LAYOUTS[layout].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(limits, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(limits, "_MOUNTS", tmp_path)
    monkeypatch.setattr(limits.os, "process_cpu_count", lambda: 64, raising=False)
    assert (limits.cores(), limits.available_bytes()) == (3, 3_000_000)
