"""A checkpoint's ids are those of the tokenizers library, and of transformers, at any length."""

import functools
import json
import random

import numpy as np
import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, trainers
from tokenizers import pre_tokenizers as splitters

from jaxprec.data import SequenceData, SequenceOptions
from jaxprec.data.cache import shards
from jaxprec.data.readers import documents
from jaxprec.data.sequences.prepared import load_tokens
from jaxprec.data.tokenizers import ByteTokenizer, ProteinTokenizer, SubwordTokenizer, base
from jaxprec.models import load_tokenizer

SPECIAL = ["<unk>", "<s>", "</s>", "<|endoftext|>"]
WORDS = [
    "the",
    "cat",
    "sat",
    "on",
    "a",
    "mat",
    "It's",
    "caf\xe9",
    "cafe\u0301",
    "中文",
    "🧬",
    "2024",
    ".",
]
BETWEEN = [" "] * 12 + [
    "",
    "  ",
    "\n",
    "\n\n",
    " \n ",
    "\t",
    "<s>",
    " </s> ",
    "<|endoftext|>",
    "<new>",
]


def prose(seed, words):
    """With runs of digits, letters and spaces, whose tokens depend on where they began."""
    draw = random.Random(seed)

    def word():
        return (
            draw.choice("1a ") * draw.randrange(400) if draw.random() < 0.01 else draw.choice(WORDS)
        )

    return "".join(word() + draw.choice(BETWEEN) for _ in range(words))


def byte_level(*first, use_regex=True):
    return splitters.Sequence([*first, splitters.ByteLevel(False, use_regex=use_regex)])


SPACES = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
LLAMA3 = splitters.Split(Regex(r" ?\p{L}+|\p{N}{1,3}|\s*\n+|\s+(?!\S)|\s+"), "isolated")
PIPELINES = {
    "prepended": ("BPE", normalizers.Sequence(SPACES), None),
    "metaspace": ("BPE", None, splitters.Metaspace(prepend_scheme="first")),
    "digits": ("BPE", None, byte_level(splitters.Digits(True))),
    "triples": ("BPE", None, byte_level(LLAMA3, use_regex=False)),
    "prefixed": ("BPE", normalizers.Strip(), splitters.ByteLevel(True)),
    "unigram": ("Unigram", normalizers.NFKC(), splitters.Metaspace()),
    "wordpiece": ("WordPiece", normalizers.BertNormalizer(), splitters.BertPreTokenizer()),
}


@functools.cache
def trained(pipeline):
    kind, normalizer, splitter = PIPELINES[pipeline]
    if kind == "Unigram":
        pieces = dict.fromkeys([*SPECIAL, *"▁1athe", *WORDS, *(f"▁{word}" for word in WORDS)])
        theirs = Tokenizer(models.Unigram([(p, -2 - n / 7) for n, p in enumerate(pieces)], 0))
    else:
        theirs = Tokenizer(getattr(models, kind)(unk_token="<unk>"))
    theirs.normalizer, theirs.pre_tokenizer = normalizer, splitter
    is_bytes = pipeline in ("digits", "triples", "prefixed")
    if kind != "Unigram":
        trainer = trainers.BpeTrainer if kind == "BPE" else trainers.WordPieceTrainer
        alphabet = splitters.ByteLevel.alphabet() if is_bytes else []
        options = {"special_tokens": SPECIAL, "initial_alphabet": alphabet, "show_progress": False}
        corpus = prose(0, 3000).split("<new>")
        theirs.train_from_iterator(corpus, trainer(vocab_size=len(alphabet) + 150, **options))
    theirs.decoder = decoders.ByteLevel() if is_bytes else None
    theirs.add_special_tokens([*SPECIAL, AddedToken("</s>", lstrip=True, rstrip=True)])
    return theirs


def save(folder, pipeline, **settings):
    trained(pipeline).save(str(folder / "tokenizer.json"))
    named = {"bos_token": "<s>", "eos_token": "</s>", "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(named | settings))
    (folder / "config.json").write_text('{"model_type": "llama"}')
    return folder


def cached(folder, name, content, **options):
    """Each document's ids, from a token cache."""
    (path := folder / name).write_bytes(content.encode())
    options = SequenceOptions(path=str(path), seq_len=8, cache_dir=str(folder / "cache"), **options)
    corpus = load_tokens(str(path), options, load_tokenizer(folder))
    spans = (zip(block.starts, block.lengths, strict=True) for block in corpus.documents())
    return [corpus.tokens(int(at), int(size)).tolist() for block in spans for at, size in block]


def check_documents(folder, encode, seeds, monkeypatch):
    """With every size made small, so that each document is cut many times."""
    monkeypatch.setattr("os.fsync", lambda _: None)
    monkeypatch.setattr(base, "_LONGEST_PIECE", 500)
    monkeypatch.setattr(documents, "_WINDOW", 512)
    monkeypatch.setattr(shards, "SHARD_BYTES", 6000)
    for module in (base, documents):
        monkeypatch.setattr(module, "CONTEXT", 128)
    for seed in seeds:
        texts = ["the " + prose(f"{seed} {words}", words) for words in (0, 3, 1500, 20, 700)]
        rows = "\n".join(json.dumps({"text": text}) for text in texts)
        assert cached(folder, f"{seed}.jsonl", rows) == list(map(encode, texts))
        assert cached(folder, f"{seed}.txt", texts[2].replace("\n", "\r\n")) == [encode(texts[2])]


SEEDS = [range(1), pytest.param(range(1, 30), marks=pytest.mark.exhaustive)]


@pytest.mark.parametrize("seeds", SEEDS)
@pytest.mark.parametrize("pipeline", PIPELINES)
def test_a_document_gets_the_ids_that_it_has_whole(pipeline, seeds, tmp_path, monkeypatch):
    def encode(text):
        return trained(pipeline).encode(text, add_special_tokens=False).ids

    check_documents(save(tmp_path, pipeline), encode, seeds, monkeypatch)


def test_a_long_document_gains_no_token_and_is_never_encoded_whole(tmp_path, monkeypatch):
    text, sizes = " ".join(random.Random(0).choices(WORDS[:6], k=180_000)), []
    encode_each = SubwordTokenizer.encode_each

    def measuring(self, texts):
        sizes.extend(map(len, texts))
        return encode_each(self, texts)

    monkeypatch.setattr(SubwordTokenizer, "encode_each", measuring)
    (ids,) = cached(save(tmp_path, "prepended"), "a.txt", text)
    assert ids == trained("prepended").encode(text).ids
    assert max(sizes) < len(text) / 2


NEW = {"content": "<new>", "special": False, "normalized": False}
FOLDERS = {
    **{pipeline: (pipeline, {}) for pipeline in PIPELINES},
    "Llama 2": ("prepended", {"tokenizer_class": "LlamaTokenizer", "legacy": False}),
    "Llama 1": ("prepended", {"tokenizer_class": "LlamaTokenizerFast", "legacy": True}),
    "no prefix": ("metaspace", {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}),
    "DeepSeek": ("triples", {"tokenizer_class": "LlamaTokenizerFast", "legacy": True}),
    "Code Llama": ("prepended", {"tokenizer_class": "CodeLlamaTokenizer"}),
    "SmolLM2": ("digits", {"tokenizer_class": "GPT2Tokenizer"}),
    "vocab.json": ("digits", {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}),
    "GPT-NeoX": ("digits", {"tokenizer_class": "GPTNeoXTokenizer"}),
    "Qwen2": ("triples", {"tokenizer_class": "Qwen2Tokenizer"}),
    "a new pad token": ("digits", {"pad_token": "<new>"}),
    "an extra token": ("digits", {"additional_special_tokens": ["<new>", "cat"]}),
    "an added token": ("digits", {"added_tokens_decoder": {"406": NEW}}),
    "special tokens split": ("digits", {"split_special_tokens": True}),
}


@pytest.mark.parity
@pytest.mark.parametrize("seeds", SEEDS)
@pytest.mark.parametrize("kind", FOLDERS)
def test_any_folder_gives_transformers_ids(kind, seeds, tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    pipeline, settings = FOLDERS[kind]
    save(tmp_path, pipeline, **settings)
    if kind == "vocab.json":
        (tmp_path / "tokenizer.json").unlink()
        trained(pipeline).model.save(str(tmp_path))
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    encode = functools.partial(theirs.encode, add_special_tokens=False)
    check_documents(tmp_path, encode, seeds, monkeypatch)


@pytest.mark.parity
def test_the_byte_tokenizer_is_exported_with_its_own_ids(tmp_path):
    transformers, ours = pytest.importorskip("transformers"), ByteTokenizer()
    for name, content in ours.files.items():
        (tmp_path / name).write_bytes(content)
    theirs, text = transformers.AutoTokenizer.from_pretrained(tmp_path), "a <EOS> <0x41> é\n"
    assert theirs.encode(text) == [ours.bos_id, *text.encode()]


def test_settings_that_change_the_ids_change_the_cache_but_not_the_name(tmp_path):
    name = load_tokenizer(save(tmp_path, "digits")).name
    (tmp_path / "a.txt").write_text("a<new>")
    options = SequenceOptions(
        path=str(tmp_path / "a.txt"), seq_len=8, cache_dir=str(tmp_path / "c")
    )
    assert load_tokens(options.path, options, load_tokenizer(tmp_path)).total > 2
    padded = load_tokenizer(save(tmp_path, "digits", pad_token="<new>"))
    assert (load_tokens(options.path, options, padded).total, padded.name) == (2, name)


def save_esm(folder, added, listed_in):
    (folder / "vocab.txt").write_bytes(ProteinTokenizer().files["vocab.txt"])
    (folder / "config.json").write_text("{}")
    settings = {"tokenizer_class": "EsmTokenizer"}
    if listed_in == "added_tokens.json":
        (folder / listed_in).write_text(json.dumps({t: n for n, t in enumerate(added, 33)}))
    else:
        settings[listed_in] = {n: {"content": t} for n, t in enumerate(added, 33)}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return load_tokenizer(folder)


@pytest.mark.parametrize("listed_in", ["added_tokens.json", "added_tokens_decoder"])
def test_tokens_added_to_esm_have_their_ids(listed_in, tmp_path):
    ours = save_esm(tmp_path, ["J", "s", "pY"], listed_in)
    assert ours.encode("LJjSspY<mask>?").tolist() == [4, 33, 33, 8, 34, 35, 32, 3]
    assert (ours.vocab_size, ours.special_ids) == (36, {0, 1, 2, 3, 31, 32})


@pytest.mark.parity
@pytest.mark.parametrize("listed_in", ["added_tokens.json", "added_tokens_decoder"])
def test_esm_gives_transformers_ids(listed_in, tmp_path):
    transformers, added = pytest.importorskip("transformers"), ["J", "s", "pY", "<glyco>", "*"]
    ours = save_esm(tmp_path, added, listed_in)
    text = "".join(random.Random(0).choices([*"LAGVSXBUZO.- ", "<mask>", *added], k=2000)) + "*"
    for _ in ("as it came", "as we export it"):
        theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
        assert ours.encode(text).tolist() == theirs.encode(text, add_special_tokens=False)
        for name, content in ours.files.items():
            (tmp_path / name).write_bytes(content)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("the cat", "<s>the cat</s>"),
        ("<s>the cat", "<s>the cat</s>"),
        ("<s>the<|endoftext|>a</s>", "<s>the<|endoftext|>a</s>"),
        ("<s>the<|endoftext|>\n<s>a<|endoftext|>\n", "<s>the<|endoftext|>\n<s>a<|endoftext|>\n"),
    ],
)
@pytest.mark.parametrize("spare", [0, 2, 9])
def test_a_rendered_chat_gets_no_second_bos_or_eos(text, expected, spare, tmp_path):
    save(tmp_path, "digits", eos_token="<|endoftext|>" if text.endswith("\n") else "</s>")
    for name, content in [("train", "a mat"), ("eval", text)]:
        (tmp_path / f"{name}.jsonl").write_text(json.dumps({"text": content}))
    options = SequenceOptions(
        path=str(tmp_path / "train.jsonl"),
        eval_path=str(tmp_path / "eval.jsonl"),
        seq_len=len(trained("digits").encode(text)) + 2 + spare,
        cache_dir=str(tmp_path / "cache"),
    )
    (batch,) = SequenceData(
        options, batch_size=1, tokenizer=load_tokenizer(tmp_path)
    ).eval_batches()
    ids = trained("digits").encode(expected).ids
    np.testing.assert_array_equal(batch["input_ids"][batch["segment_ids"] > 0], ids)
    np.testing.assert_array_equal(batch["labels"][batch["labels"] >= 0], ids[1:])
