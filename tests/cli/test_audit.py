import json
import re

import pytest

from jaxprec.configs import recipe_names
from support import ROOT
from support.cli import command, in_a_process

PROGRAM = """
import jax, jax.numpy as jnp

def count(ones, bins):
    return jax.ops.segment_sum(ones, bins, 1)

def with_inputs():
    return count, jnp.ones(1024, jnp.bfloat16), jnp.zeros(1024, int)

def tally():
    return lambda seen: seen + 1, jnp.zeros((), jnp.bfloat16)
"""


def parsed(output):
    return json.JSONDecoder().raw_decode(output, output.index("{"))[0]


def test_a_function_in_a_file(tmp_path):
    (tmp_path / "counting.py").write_text(PROGRAM)
    shapes = ["counting.py:count", "--input", "bf16[1024]", "--input", "int32[1024]"]
    assert "counting.py:5: narrow-scatter" in command("audit", *shapes, succeeds=False)
    assert "1 waived" in command("audit", *shapes, "--waive", "narrow-scatter=counts are small")
    assert "0 finding(s)" in command("audit", *(text.replace("bf16", "f32") for text in shapes))
    report = parsed(command("audit", "counting.py:with_inputs", "--json", succeeds=False))
    assert ([f["line"] for f in report["findings"]], report["errors"]) == ([5], {"result": 0.75})
    assert "0 finding(s)" in command("audit", "counting.py:tally")
    output = command("audit", "counting.py:tally", "--steps", "512", succeeds=False)
    assert "50% wrong after 512 steps" in " ".join(output.split())
    for arguments, message in [
        (["quickstart", "--steps", "2"], "A recipe is only traced"),
        (["counting.py:count"], "Give each argument's shape"),
        (["counting.py:cuont"], "Did you mean 'count'"),
        (["counting.py"], "Name the function"),
        (["absent.py:count"], "cannot be imported"),
        (["counting.py:count", "--input", "bf16(3)"], "a dtype and a shape"),
        (["counting.py:count", "--input", "bf16[3]"], "cannot be traced"),
    ]:
        assert message in command("audit", *arguments, succeeds=False)


@pytest.mark.whole_steps
def test_a_recipe_that_rounds_its_moments_to_nearest_does_not_pass():
    report = parsed(
        command("audit", "quickstart", "optimizer.rounding=nearest", "--json", succeeds=False)
    )
    assert {finding["rule"] for finding in report["findings"]} == {"narrow-update"}


# Every model at its small size.
SOME = ["quickstart", "esm2-tiny", "tpconv-tiny", "deepseek-v3-tiny", "nemotron-h-tiny"]
OTHERS = [name for name in recipe_names() if name not in SOME]


@pytest.mark.whole_steps
@pytest.mark.slow
@pytest.mark.parametrize(
    "names", [SOME, pytest.param(OTHERS, marks=pytest.mark.exhaustive)], ids=["some", "others"]
)
def test_every_recipe_audits_clean(names):
    # In one process with devices for the largest mesh, since each would import and trace anew.
    script = (
        "import sys, jax; jax.config.update('jax_num_cpu_devices', 256)\n"
        "from jaxprec.cli import main\n"
        "from click.testing import CliRunner\n"
        "for name in sys.argv[1:]:\n"
        "    run = CliRunner().invoke(main, ['audit', name, '--json'], catch_exceptions=False)\n"
        "    print(run.stdout)"
    )
    result = in_a_process("-c", script, *names)
    assert result.returncode == 0, result.stderr
    reports = [json.loads(text) for text in re.findall(r"^{.*?^}", result.stdout, re.M | re.S)]
    found = {
        n: r["findings"] + r["waived"] + r["not_checked"][:-1]
        for n, r in zip(names, reports, strict=True)
    }
    assert not any(found.values()), found


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["nnx", "linen"])
def test_one_line_mends_the_embeddings_gradient(kind):
    result = in_a_process(ROOT / "examples" / f"mend_{kind}.py")
    before, after = map(float, re.findall(r"embedding is ([\d.]+)% wrong", result.stdout))
    assert before > 50 > 2 > after
    assert re.findall(r"(\d) finding", result.stdout) == ["1", "0"]
