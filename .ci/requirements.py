"""Prints the project's dependencies for pip: as declared or, with --oldest, each at its lower bound."""

import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for requirement in project["dependencies"]:
    assert ">=" in requirement, f"{requirement} has no lower bound"
    print(requirement.replace(">=", "==") if "--oldest" in sys.argv else requirement)
