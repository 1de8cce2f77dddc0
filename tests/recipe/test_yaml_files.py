"""Recipes and `config.json` as people save them, and past their limits."""

import gzip
import json
import shutil

import pytest

from jaxprec.configs import find_recipe
from jaxprec.errors import InputError
from jaxprec.models.hf.description import describe
from jaxprec.models.hf.load import Checkpoint
from jaxprec.recipe.load import load_recipe
from jaxprec.recipe.yaml_files import parse_yaml, to_yaml
from support import GOLDEN

SAVED = {
    "Notepad": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "PowerShell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "an old Mac": lambda text: text.strip().replace("\n", "\r").encode(),
    "a spreadsheet": lambda text: text.replace("\n", "\t\t\r\n").encode(),
}


def laughs(item):
    """Each line holds the one before nine times."""
    lines = [f"a{n}: &a{n} {item(', '.join([f'*a{n - 1}'] * 9))}" for n in range(1, 12)]
    return "\n".join(["a0: &a0 {x: 1}", *lines])


@pytest.mark.parametrize("by", SAVED)
def test_a_recipe_and_a_config_read_the_same_however_they_were_saved(tmp_path, by):
    for read, path in [
        (load_recipe, find_recipe("quickstart")),
        (describe, GOLDEN / "llama" / "config.json"),
    ]:
        (tmp_path / path.name).write_bytes(SAVED[by](path.read_text()))
        assert read(tmp_path / path.name) == read(path)


def test_no_break_spaces_from_a_web_page_indent_a_recipe(tmp_path):
    path = find_recipe("quickstart")
    pasted = path.read_text().replace("  ", "\N{NO-BREAK SPACE}" * 2)
    (tmp_path / path.name).write_bytes(pasted.encode())
    assert load_recipe(tmp_path / path.name) == load_recipe(path)


def test_anchors_and_merges_work(tmp_path):
    text = "extends: quickstart\neval: &often {every: 7}\nlog: *often\ncheckpoint: {<<: *often}"
    (tmp_path / "a.yaml").write_text(text)
    recipe = load_recipe(tmp_path / "a.yaml")
    assert (recipe.eval.every, recipe.log.every, recipe.checkpoint.every) == (7, 7, 7)


BAD_RECIPES = {
    "alias bomb": (laughs(lambda x: f"[{x}]"), "with its aliases written out"),
    "merge bomb": (laughs(lambda x: f"{{<<: [{x}]}}"), "with its aliases written out"),
    "circle": ("model: &a {x: *a}", "deeper than the 32 levels"),
    "deep": ("a: " + "[" * 50_000, "deeper than the 32 levels"),
    "deep by aliases": (
        "a0: &a0 1\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(40)),
        "deeper than the 32 levels",
    ),
    "large": ("# a\n" * 30_000, "up to 100,000 bytes"),
    "large unpacked": (gzip.compress(b"# a\n" * 30_000), "up to 100,000 bytes"),
    "Python": ("seed: !!python/object/apply:os.getpid []", "constructor for the tag"),
    "Windows path": ('seed: 0\nrun_dir: "C:\\Users"', "line 2 .* in single quotes"),
    "Windows-1252": ("seed: 0\n# naïve".encode("cp1252"), "line 2.* UTF-8"),
    "Markdown": ("```yaml\nseed: 0\n```", "line 1 .* Remove Markdown"),
    "two documents": ("seed: 0\n---\nseed: 1", "Keep one"),
    "odd key": ("? [{a: 1}]\n: 2", "not valid YAML"),
}


@pytest.mark.parametrize("case", BAD_RECIPES)
def test_a_recipe_is_refused_with_its_cause(tmp_path, case):
    text, message = BAD_RECIPES[case]
    (tmp_path / "a.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    with pytest.raises(InputError, match=message):
        load_recipe(tmp_path / "a.yaml")


def test_overrides_and_extends_have_limits_too(tmp_path):
    for override in ["model.a=" + "[" * 99 + "]" * 99, "model" + ".a" * 99 + "=1"]:
        with pytest.raises(InputError, match=" 32 "):
            load_recipe("quickstart", [override])
    for n in range(40):
        (tmp_path / f"{n}.yaml").write_text(f"extends: {n + 1}.yaml")
    with pytest.raises(InputError, match="extends more than 32"):
        load_recipe(tmp_path / "0.yaml")


BAD_OPTIONS = {
    "comment": ("// mine\n", "line 1.* has '// mine.* no comments"),
    "no-break space": ('\N{NO-BREAK SPACE}"use_cache": true', r"has '\\xa0.* no-break spaces"),
    "deep": ('"use_cache": ' + "[" * 201 + "]" * 201, "recursion limit.* up to 200 levels"),
    "very deep": ('"use_cache": ' + "[" * 500_000, "recursion limit.* up to 200 levels"),
    "large": ('"use_cache": true' + " " * 16_000_000, "up to 16,000,000 bytes"),
    "long number": ('"use_cache": ' + "9" * 5000, "out of range.* thousands of digits"),
    "endless layers": ('"num_hidden_layers": 1000000000000', "cannot make 1,000,000,000,000"),
}


@pytest.mark.parametrize("case", BAD_OPTIONS)
def test_a_config_is_refused_with_its_cause(tmp_path, case):
    option, message = BAD_OPTIONS[case]
    path = shutil.copytree(GOLDEN / "llama", tmp_path / "model") / "config.json"
    path.write_bytes((json.dumps(json.loads(path.read_text()))[:-1] + f", {option}}}").encode())
    with pytest.raises(InputError, match=message):
        Checkpoint(path.parent)


@pytest.mark.parametrize(
    "text", ["007", "no", "~", "é #: [", "a\xa0b", "a\x85b", "a\t", "x\n y \n", "a  b " * 40]
)
def test_a_users_text_reads_back_from_a_recorded_recipe(text):
    assert parse_yaml(to_yaml({"path": text}), "recipe.yaml") == {"path": text}
