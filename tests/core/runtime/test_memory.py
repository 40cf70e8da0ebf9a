import pytest

from tffs.core.runtime import memory, memory_per_rank
from tffs.core.runtime.memory import cgroup_limits


@pytest.mark.parametrize(
    ("membership", "files", "limits"),
    [
        ("0::/job/step", {"job/memory.max": "700", "job/step/memory.max": "max"}, {700}),
        ("0::/", {"memory.max": "500\n"}, {500}),
        ("4:memory:/outside/the/container\n2:cpu:/", {"memory/memory.limit_in_bytes": "9"}, {9}),
        ("0::/job", {}, set()),
    ],
)
def test_the_limits_of_a_control_group_and_its_parents_count(tmp_path, membership, files, limits):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert set(cgroup_limits(f"{tmp_path}/membership", str(tmp_path))) == limits


@pytest.mark.parametrize(
    ("variable", "value", "ranks"),
    [
        ("LOCAL_WORLD_SIZE", "8", 8),
        ("SLURM_STEP_TASKS_PER_NODE", "4(x2),3", 4),
        ("LOCAL_WORLD_SIZE", "0", 1),
    ],
)
def test_ranks_share_their_machines_memory(monkeypatch, variable, value, ranks):
    for name in memory._LOCAL_RANKS:
        monkeypatch.delenv(name, raising=False)
    whole = memory_per_rank.__wrapped__()
    monkeypatch.setenv(variable, value)
    assert 0 < memory_per_rank.__wrapped__() == whole // ranks
