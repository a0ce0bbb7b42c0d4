"""pip builds and installs the last commit."""

from tests.deploy.commands import AGREES, ROOT, install_with_pip, run_example


def test_a_git_url_installs_and_runs_the_example(tmp_path):
    programs = install_with_pip(tmp_path / "venv", f"shunter[example] @ git+{ROOT.as_uri()}")
    assert AGREES in run_example(programs)
