"""Finds Docker Compose. `config` needs no engine, so a machine without Docker gets the program."""

import functools
import shutil
import subprocess

from collector.native import programs

VERSION = "5.5.1"
ROOT = programs.MANIFEST.parents[2]


@functools.cache
def command():
    if shutil.which("docker"):
        plugin = subprocess.run(["docker", "compose", "version"], capture_output=True)
        if plugin.returncode == 0:
            return ("docker", "compose")
    return (str(programs.cached("docker-compose", VERSION, _get)),)


def _get(work):
    if shutil.which("micromamba"):
        install = ["micromamba", "create", "--quiet", "--yes", "--always-copy", "-c", "conda-forge"]
        done = subprocess.run([*install, "-p", work / "env", f"docker-compose={VERSION}"])
        if done.returncode == 0:
            return (work / "env/bin/docker-compose").resolve()
    return programs.build_go(f"github.com/docker/compose/v5/cmd@v{VERSION}", work)
