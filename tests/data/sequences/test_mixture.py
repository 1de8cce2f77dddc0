import json
import os
from pathlib import Path

import chex
import numpy as np
import pytest

from jaxprec.data import BySource, MixtureData, MixtureOptions, Source
from jaxprec.data.blend import Blend, Cursor, as_integers
from jaxprec.recipe.build import resolve_data
from jaxprec.recipe.length import with_steps
from jaxprec.recipe.load import load_recipe
from jaxprec.runs.history import Phase
from jaxprec.train import CausalLM
from jaxprec.train.evaluation import Evaluator
from support.cli import command
from support.corpora import EOS, ByteBigram, documents, load, train, write_jsonl, write_megatron
from support.sequences import letters, reverse_complement
from support.training import make_steps, read_metrics

LETTERS = {"web": "abcd", "code": "klmn", "maths": "wxyz"}
PATHS = {"web": "web.jsonl", "code": "code.bin", "maths": "maths.jsonl"}
WEIGHTS = {"web": {0: 7, 5: 1}, "code": 2.9, "maths": {3: 0.4}}


@pytest.fixture(autouse=True)
def _sources(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    write_jsonl("web.jsonl", documents(60, 0, LETTERS["web"]))
    write_megatron("code", [[*x.encode(), EOS] for x in documents(25, 1, LETTERS["code"])])
    write_jsonl("maths.jsonl", documents(15, 2, LETTERS["maths"]))


def mix(weights=WEIGHTS, *, sources=None, batch_size=4, share=(0, 1), masked=False, **options):
    sources = sources or {name: Source(path=PATHS[name], weight=x) for name, x in weights.items()}
    options = MixtureOptions(sources=sources, **{"seq_len": 32, "cache_dir": "cache"} | options)
    return MixtureData(options, batch_size=batch_size, share=share, masked=masked)


def rows_of(name, batches):
    ids = np.concatenate([batch["input_ids"] for batch in batches])
    return ids[np.isin(ids, [*LETTERS[name].encode()]).any(1)].tolist()


def alone(name, count):
    return load(PATHS[name], batch_size=count).train_batch(0)["input_ids"].tolist()


def test_the_shares_of_tokens_are_the_weights_before_and_after_a_change():
    data = mix({"web": {0: 0.7, 10: 0.1}, "code": 0.3, "maths": {10: 0.6}}, batch_size=64)
    for steps, shares in [(range(10), [0.7, 0.3, 0]), (range(10, 20), [0.1, 0.3, 0.6])]:
        ids = np.concatenate([data.train_batch(step)["input_ids"] for step in steps])
        counts = np.array([np.isin(ids, [*own.encode()]).sum() for own in LETTERS.values()])
        assert counts / counts.sum() == pytest.approx(shares, abs=0.01)
    assert "after step 10, the rows are 30.0% code, 60.0% maths, 10.0% web" in data.describe()


@pytest.mark.parametrize("sources", [1, 2, 7, 50])
def test_no_source_is_ever_more_than_a_few_rows_from_its_share(sources):
    weights = np.random.default_rng(sources).exponential(size=sources) * (np.arange(sources) != 3)
    cursors = [Cursor(data=None, epoch_rows=None)] * sources
    blend = Blend(sources=cursors, changes=[(0, as_integers(weights))])
    read = np.zeros(sources, int)
    for row, (source, place) in enumerate(blend.deal(range(1000)), 1):
        assert place == read[source]
        read[source] += 1
        assert np.abs(read - row * weights / weights.sum()).max() < 2
    assert [cursor.row for cursor in blend.cursors(1000)] == read.tolist()


def test_each_source_gives_the_rows_that_it_would_give_alone():
    batches = list(map(mix().train_batch, range(40)))
    for name in PATHS:
        rows = rows_of(name, batches)
        assert rows == alone(name, len(rows))


@pytest.mark.parametrize("masked", [False, True])
def test_the_stream_depends_on_no_process_count_batch_size_or_order_of_sources(masked):
    weights = {"web": 3, "code": 2}
    whole = mix(weights, batch_size=8, masked=masked).train_batch(3)
    shards = [
        mix(weights, batch_size=8, share=(n, 2), masked=masked).train_batch(3) for n in (0, 1)
    ]
    smaller = map(mix(dict(reversed(weights.items())), masked=masked).train_batch, (6, 7))
    for first, second in (shards, smaller):
        chex.assert_trees_all_equal({x: np.vstack([first[x], second[x]]) for x in whole}, whole)


def test_each_source_has_its_own_held_out_loss():
    data = mix()
    losses, table = train(data, "run", steps=2)
    log_p = table - np.log(np.exp(table.astype(float)).sum(1, keepdims=True))
    each = {}
    for name, path in PATHS.items():
        batches = load(path).eval_batches()
        ids, labels = (np.vstack([x[key] for x in batches]) for key in ("input_ids", "labels"))
        each[name] = -log_p[ids[labels >= 0], labels[labels >= 0]]
        assert losses[-1][f"eval_loss/{name}"] == pytest.approx(each[name].mean(), rel=1e-5)
    assert losses[-1]["eval_loss"] == pytest.approx(np.hstack([*each.values()]).mean(), rel=1e-5)


@pytest.mark.slow
def test_a_run_that_dies_resumes_bit_for_bit_on_either_side_of_a_change(monkeypatch):
    unbroken, weights = train(mix(), "unbroken", 9)
    for last in (2, 4, 7):
        data = mix()

        def dying(blend, first, batch=data._batch, last=last):
            if first >= 4 * last:
                raise OSError("the node is gone")
            return batch(blend, first)

        monkeypatch.setattr(data, "_batch", dying)
        with pytest.raises(OSError, match="the node is gone"):
            train(data, "broken", 9, checkpoint_every=1)
    losses, resumed = train(mix(), "broken", 9)
    assert losses == unbroken
    assert resumed.tobytes() == weights.tobytes()


def test_sources_keep_their_places_whatever_else_changes():
    """A run goes from one source to a mixture, to other weights and batches, and back to one."""
    chain = [
        load(PATHS["web"]),
        mix({"web": 1, "code": 2}),
        mix({"web": 5, "code": {0: 1, 13: 9}}, batch_size=6),
        mix({"code": 1, "maths": 1, "web": 1}, batch_size=2),
        load(PATHS["code"]),
    ]
    before, batches = {}, []
    for step, data in zip(range(0, 25, 5), chain, strict=True):
        row = before["row"] if before.get("data") == data.fingerprint else 0
        phase = {"data": data.fingerprint, "epoch_rows": data.epoch_rows, "row": row}
        phase |= json.loads(json.dumps(data.follow(before, step, row)))
        batches += map(data.batches_from(step, phase["row"]), range(step, step + 5))
        before = phase | {"row": phase["row"] + 5 * data.batch_size}
    for name in PATHS:
        rows = rows_of(name, batches)
        assert rows == alone(name, len(rows))
    assert [len(rows_of("code", [batches[step]])) for step in (12, 13)] == [1, 4]


@pytest.mark.slow
def test_a_branch_anneals_on_a_mixture_and_resumes_from_its_own_record(monkeypatch):
    def run(run_dir, steps, **options):
        data = mix({"web": 1, "code": {0: 1, 7: 3}})

        def watched(blend, first, batch=data._batch):
            read[run_dir, first // 4] = batch(blend, first)
            return read[run_dir, first // 4]

        monkeypatch.setattr(data, "_batch", watched)
        return train(data, run_dir, steps, **options)[1].tobytes()

    read = {}
    train(load(PATHS["web"]), "parent", 5)
    run("paused", 8, branch_from="parent@5")
    assert run("paused", 11, branch_from="parent@5") == run("unbroken", 11, branch_from="parent@5")
    batches = [read["unbroken", number] for number in range(6)]
    assert rows_of("web", batches) == alone("web", 20 + 2 * 2 + 4)[20:]
    assert rows_of("code", batches) == alone("code", 2 * 2 + 4 * 3)


def labels_of(data):
    batches = map(data.train_batch, range(data.epoch_size))
    return [bytes(row[row > 3].astype(np.uint8)).decode() for x in batches for row in x["labels"]]


def test_what_one_source_holds_out_is_no_label_in_another():
    texts = [letters(seed, 30, "abcdefgh") for seed in range(40)]
    paths = {"all": write_jsonl("all.jsonl", texts), "best": write_jsonl("best.jsonl", texts[:10])}
    data = mix(sources={name: Source(path=path) for name, path in paths.items()})
    held_out = {
        bytes(row[row > 3].astype(np.uint8)).decode()
        for batch in data.eval_batches()
        for row in batch["input_ids"]
    }
    assert {*labels_of(data)} == {*texts} - held_out | {""}
    assert "are held out by other sources" in data.describe()


def test_a_kmer_that_one_source_holds_out_is_no_label_in_another():
    gene, left, right = letters(0, 50), letters(1, 40) + "N", "N" + letters(2, 40)
    held_out = write_jsonl("held.jsonl", [reverse_complement(gene)])
    other = write_jsonl("other.jsonl", [letters(3, 20)])
    sources = {
        "a": Source(path=write_jsonl("a.jsonl", [left + gene + right]), eval_path=other),
        "b": Source(path=write_jsonl("b.jsonl", [letters(4, 99)]), eval_path=held_out),
    }
    data = mix(sources=sources, alphabet="dna", seq_len=256)
    assert {*labels_of(data)} == {left[:-1] + right[1:], letters(4, 99)}


def test_a_source_may_not_hold_out_what_it_was_trained_on():
    single = load(PATHS["web"])
    for earlier in (mix().split, single.split | {"data": single.fingerprint}):
        assert mix({"web": 1, "code": 1}).check_held_out([earlier]) is None
        assert "in the source web" in mix({"web": 1}, eval_fraction=0.3).check_held_out([earlier])
    assert load(PATHS["web"], eval_fraction=0.3).check_held_out([mix().split])


RECIPE = """
extends: text-tiny
model: {hidden_size: 32, intermediate_size: 32, num_layers: 1, num_heads: 2}
data:
  seq_len: 32
  sources:
    web: {path: web.jsonl, weight: {0: 3, 4: 1}}
    code: {path: code}
train: {epochs: 0.25, batch_size: 4}
precision: {preset: fp32}
mesh: {data: 1}
"""


def recipe(*overrides):
    Path("mix.yaml").write_text(RECIPE)
    return load_recipe("mix.yaml", overrides)


def test_a_recipe_takes_one_way_of_giving_its_data_and_its_length():
    assert (recipe().data.kind, recipe().train.steps) == ("mixture", None)
    plain = recipe("data.path=web.jsonl", "train.steps=5")
    assert (plain.data.kind, plain.train.epochs) == ("sequences", None)
    changed = recipe("data.sources.web=null", "data.sources.x.path=007", "data.sources.x.weight=2")
    assert resolve_data(changed).arguments["options"].schedule == {0: [1, 2]}
    assert "code: the cache is" in command("prepare", "mix.yaml", "--workers=1")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.sources.web.weight=-1", "must be 0 or more"),
        ("data.sources.web.weight=lots", r"data\.sources\.web\.weight cannot be 'lots'"),
        ("data.sources.web.wieght=1", r"Did you mean 'data\.sources\.web\.weight'"),
        ("data.sources.web.seq_len=8", r"Set data\.seq_len, for all sources"),
        ("data.sources.new.weight=1", r"needs data\.sources\.new\.path"),
        ("data.sources={a: {path: x, weight: {5: 1}}}", "No source has a weight .* from step 0"),
        ("data.sources={a/b: {path: x}}", "A source's name is letters"),
        ("data.eval_path=x", "Give each source its own"),
        ("train.epochs=null", r"needs train\.steps"),
    ],
)
def test_a_bad_mixture_is_refused(override, message):
    with pytest.raises(ValueError, match=message):
        resolve_data(recipe(override))


def test_a_length_in_epochs_or_tokens_outlives_a_change_of_batch_size():
    data = load(write_jsonl("a.jsonl", [letters(n, 30) for n in range(80)]), eval_path="web.jsonl")

    def steps(*overrides, history=(), step=0):
        return with_steps(recipe(*overrides), data, history, step).train.steps

    assert [steps(f"train.epochs={x}") for x in (0.1, 2, 2.01)] == [2, 40, 41]
    assert [steps(f"train.tokens={x}") for x in (1, "1.28e3", 1281)] == [1, 10, 11]
    assert steps("train.epochs=2", "train.steps=7") == 7
    settings = {"train.batch_size": 8, "data.seq_len": 32}
    past = {"history": [Phase(data=data.fingerprint, epoch_rows=80, settings=settings)], "step": 5}
    assert steps("train.epochs=2", **past) == steps("train.tokens=5120", **past) == 5 + 30
    # A branch's epochs are those of its own data.
    assert steps("train.epochs=2", history=[Phase(data="other", settings=settings)], step=5) == 45


@pytest.mark.slow
def test_a_recipes_mixture_runs_for_its_epochs_and_goes_on_from_its_own_record():
    recipe()
    command("train", "mix.yaml", "run_dir=run")
    rows = sum(load(PATHS[name]).epoch_rows for name in ("web", "code"))
    last = read_metrics(Path("run"))[-1]
    assert last["step"] == -(-rows // 16)
    assert last["eval_loss/web"] != last["eval_loss/code"]
    assert "already at step" in command("train", "run/recipe.yaml")


def test_held_out_batches_that_are_known_are_not_read_before_they_are_scored():
    data, read = mix(), []

    class Watched(BySource):
        def __getitem__(self, index):
            read.append(index)
            return super().__getitem__(index)

    batches = BySource({"all": Watched(data.eval_batches().sources)}, "a hash")
    steps = make_steps(model := ByteBigram())
    evaluator, state = Evaluator(steps, CausalLM(), batches), steps.start(model)
    assert (evaluator.fingerprint, read) == ("a hash", [])
    assert evaluator(state, should_stop=lambda: True) == {}
    expected = Evaluator(steps, CausalLM(), list(batches))(state)["eval_loss"]
    assert evaluator(state) == {"eval_loss": expected, "eval_loss/all": expected}
