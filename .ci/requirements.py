"""Prints the dependencies of the project and of the named extras for pip. With --oldest, each is at its lower bound."""

import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = [each for name in sys.argv[1:] if name != "--oldest" for each in project["optional-dependencies"][name]]
for requirement in project["dependencies"] + extras:
    assert ">=" in requirement, f"{requirement} has no lower bound"
    print(requirement.replace(">=", "==") if "--oldest" in sys.argv else requirement)
