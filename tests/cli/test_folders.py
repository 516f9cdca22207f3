"""Finding the job folders below a folder."""

from pathlib import Path

from configurator.cli.folders import job_folders


def test_a_sweep_inside_a_jobs_folder_is_found_and_its_other_folders_are_not(configure):
    assert configure("model=gpt3_tiny gpus=1 top=1 out=jobs/a").code == 0
    assert configure("model=gpt3_tiny gpus=1 top=1 out=jobs/a/inner").code == 0
    assert job_folders("jobs") == ["jobs/a"]
    Path("jobs/a/summary.csv").touch()
    assert job_folders("jobs") == ["jobs/a", "jobs/a/inner"]
