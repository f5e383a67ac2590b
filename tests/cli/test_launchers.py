import pytest

from plait.cli import main


@pytest.mark.parametrize(
    "line",
    [
        "inspect web",
        "index r.yaml",
        "plan r.yaml --steps 2",
        "peek r.yaml",
        "trace r.yaml --step 1",
        "verify r.yaml --steps 2",
        "bench r.yaml --seconds 0.05",
        "report r.yaml --steps 2",
    ],
)
def test_a_command_runs_as_one_of_several_tasks_of_srun(recipe, monkeypatch, capsys, line):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    with pytest.raises(SystemExit) as ended:
        main(line.split())
    assert ended.value.code == 0, capsys.readouterr().err
