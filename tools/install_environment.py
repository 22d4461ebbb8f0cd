"""Installs an environment.yml with py-rattler, on machines that have none of micromamba, mamba and conda."""

import argparse
import asyncio
import sys
from pathlib import Path

import rattler
import yaml


async def install(file: Path, prefix: Path, cache: Path) -> None:
    environment = yaml.safe_load(file.read_text(encoding="utf-8"))
    records = await rattler.solve(
        [channel for channel in environment["channels"] if channel != "nodefaults"],
        [rattler.MatchSpec(spec, strict=False) for spec in environment["dependencies"]],
        gateway=rattler.Gateway(cache_dir=cache / "repodata"),
        virtual_packages=rattler.VirtualPackage.detect(),
        add_pip_as_python_dependency=True,
    )
    await rattler.install(records, prefix, cache_dir=cache / "packages", show_progress=sys.stderr.isatty())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="the environment.yml")
    parser.add_argument("prefix", type=Path, help="the folder to install into")
    parser.add_argument("cache", type=Path, help="the folder for downloads")
    args = parser.parse_args()
    asyncio.run(install(args.file, args.prefix, args.cache))


if __name__ == "__main__":
    main()
