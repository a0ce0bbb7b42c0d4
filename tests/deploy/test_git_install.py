"""pip builds and installs the last commit."""

import os

from tests.deploy.commands import AGREES, ROOT, install_with_pip, run_example


def test_a_git_url_installs_and_runs_the_example(tmp_path, monkeypatch):
    # Python has another name for the same compiler, under which ccache would find nothing.
    monkeypatch.setenv("CXX", os.environ.get("CXX", "c++"))
    programs = install_with_pip(tmp_path / "venv", f"shunter[example] @ git+file://localhost{ROOT}")
    assert AGREES in run_example(programs)
