"""Print the dependencies in ./pyproject.toml, so that no image has to list them again."""

import argparse
import re
import tomllib
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--without", nargs="*", default=[], metavar="NAME", help="packages to leave out")
    left_out = parser.parse_args().without
    for requirement in tomllib.loads(Path("pyproject.toml").read_text())["project"]["dependencies"]:
        if re.split(r"[^\w.-]", requirement)[0].lower() not in left_out:
            print(requirement)


if __name__ == "__main__":
    main()
