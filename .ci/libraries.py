"""Lists what the workspace in the current folder publishes.

usage: libraries.py names | features | counts

features  prints `LIBRARY FEATURE` for each feature, and `LIBRARY -` for the library with none.
counts    compares the numbers of dependencies in docs/crates.md with Cargo's, and fails if they differ.
"""

import json
import re
import subprocess
import sys
from pathlib import Path

NONE = "-"


def cargo(*arguments: str) -> str:
    return subprocess.run(["cargo", *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout


def libraries() -> dict[str, list[str]]:
    packages = json.loads(cargo("metadata", "--no-deps", "--format-version", "1"))["packages"]
    published = [package for package in packages if package["publish"] != []]
    return {package["name"]: [NONE, *sorted(package["features"].keys() - {"default"})] for package in published}


def dependencies(library: str, feature: str) -> int:
    """How many other packages are compiled for it, build scripts' and macros' included."""
    tree = ["tree", "--locked", "--package", library, "--edges", "normal,build", "--prefix", "none"]
    tree += ["--target", "x86_64-unknown-linux-gnu", "--no-default-features"]
    listed = cargo(*tree, *([] if feature == NONE else ["--features", feature]))
    return len({tuple(line.split()[:2]) for line in listed.splitlines()}) - 1


def check_counts() -> int:
    row = re.compile(r"^\| (?:`(\S+)` )?\| (?:`(\S+)`|none)[^|]*\| (\d+) \|", re.MULTILINE)
    rows = row.findall(Path("docs/crates.md").read_text())
    stated: dict[tuple[str, str], int] = {}
    library = ""
    for name, feature, count in rows:
        library = name or library
        stated[library, feature or NONE] = int(count)
    found = {(name, feature): dependencies(name, feature) for name, all_ in libraries().items() for feature in all_}
    wrong = sorted(key for key in stated.keys() | found.keys() if stated.get(key) != found.get(key))
    for key in wrong:
        print(f"docs/crates.md has {stated.get(key)} for {' '.join(key)}, and Cargo {found.get(key)}", file=sys.stderr)
    return 1 if wrong else 0


def main(arguments: list[str]) -> int:
    if arguments == ["names"]:
        print(*libraries(), sep="\n")
    elif arguments == ["features"]:
        print(*(f"{name} {feature}" for name, all_ in libraries().items() for feature in all_), sep="\n")
    elif arguments == ["counts"]:
        return check_counts()
    else:
        print(__doc__, file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
