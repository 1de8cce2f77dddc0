import os
import platform
import subprocess
import sys

import pytest

SCRIPT = """
import os, sys
from jaxprec.recipe.allocator import restart_if_needed
print(os.getpid(), os.environ.get("GLIBC_TUNABLES"), *sys.argv[1:], sep=",", flush=True)
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
restart_if_needed()
"""


def starts(**variables):
    command = [sys.executable, "-c", SCRIPT, "two words"]
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("GLIBC_", "MALLOC_"))}
    environment |= {"JAX_PLATFORMS": "cpu", **variables}
    output = subprocess.check_output(command, env=environment, text=True)
    return [line.split(",") for line in output.splitlines()]


pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")


def test_the_same_process_starts_once_more_with_its_arguments():
    (pid, *first), second = starts()
    assert first == ["None", "two words"]
    assert second == [pid, "glibc.malloc.tcache_count=0", "two words"]


@pytest.mark.parametrize(
    "variables", [{"GLIBC_TUNABLES": "glibc.malloc.mxfast=0"}, {"MALLOC_ARENA_MAX": "2"}]
)
def test_the_users_own_tuning_is_left_alone(variables):
    assert len(starts(**variables)) == 1
