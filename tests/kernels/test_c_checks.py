"""Runs the C programs beside this file."""

import sys
from pathlib import Path

import pytest
from support.toolchains import KERNELS, TOOLCHAINS

HERE = Path(__file__).parent


@pytest.mark.parametrize("toolchain", TOOLCHAINS)
def test_vector_math_keeps_its_bounds(toolchain, tmp_path):
    TOOLCHAINS[toolchain].run(tmp_path, [HERE / "check_vector_math.c"], "65521")


@pytest.mark.parametrize(
    ("toolchain", "count"),
    [("host", 20_000), ("neon", 2_000), *(pytest.param(name, 200_000, marks=pytest.mark.slow) for name in TOOLCHAINS)],
)
def test_the_math_of_generated_loops_keeps_its_bounds(toolchain, count, tmp_path):
    TOOLCHAINS[toolchain].run(tmp_path, [HERE / "check_generated_math.c"], str(count))


@pytest.mark.slow
@pytest.mark.parametrize("toolchain", ["host", "portable"])
def test_vector_math_keeps_its_bounds_densely(toolchain, tmp_path):
    TOOLCHAINS[toolchain].run(tmp_path, [HERE / "check_vector_math.c"], "31")


def test_pool_runs_each_task_once_through_sleep_and_fork(tmp_path):
    TOOLCHAINS["host"].run(tmp_path, [HERE / "check_threads.c", KERNELS / "threads.c"])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has control groups")
def test_the_tightest_cpu_quota_counts(tmp_path):
    period = {"cpu/cpu.cfs_period_us": "100000"}
    systems = {  # Each has 8 CPUs. The values are how many of them it pays for, its /proc/self/cgroup, and its files.
        "none": (8, "0::/a", {"a/cpu.max": "max 100000"}),
        "container": (2, "0::/", {"cpu.max": "150000 100000"}),
        "parent": (1, "0::/a/b", {"a/cpu.max": "20000 100000", "a/b/cpu.max": "400000 100000"}),
        "generous": (8, "0::/", {"cpu.max": "6400000 100000"}),
        "version_1": (3, "5:cpuset:/b\n4:cpu,cpuacct:/docker/1\n0::/", {"cpu/cpu.cfs_quota_us": "300000", **period}),
        "version_1_none": (8, "4:cpuacct,cpu:/", {"cpu/cpu.cfs_quota_us": "-1", **period}),
    }
    checks = ""
    for name, (cpus, membership, files) in systems.items():
        for file, text in {"membership": membership, **files}.items():
            (tmp_path / name / file).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name / file).write_text(f"{text}\n")
        checks += f'assert(kiln_cpus_within_quota("{name}/membership", "{name}", 8) == {cpus});\n'
    (tmp_path / "main.c").write_text(f'#include <assert.h>\n#include "cgroups.h"\nint main(void) {{\n{checks}}}')
    TOOLCHAINS["host"].run(tmp_path, ["main.c"])
