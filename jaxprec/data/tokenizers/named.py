"""The tokenizer that `data.tokenizer` names, which need not come with a model."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from jaxprec.data.readers.text import reading
from jaxprec.data.tokenizers import FILES, Tokenizer, tokenizer_from
from jaxprec.data.tokenizers.subwords import TokenizerFiles
from jaxprec.errors import InputError
from jaxprec.files import refuse_lfs_pointer

_CONFIG, _SETTINGS = "config.json", "tokenizer_config.json"


def named_tokenizer(name: str, ids: Mapping[str, int]) -> Tokenizer:
    """A folder, a `tokenizer.json` or a hub name. `ids` choose special tokens, as {"eos": 2}."""
    if not (path := Path(name).expanduser()).exists():
        path = _download(name)
    paths = {file: path / file for file in (*FILES, _CONFIG) if (path / file).is_file()}
    with reading(path, "not a tokenizer, or is damaged"):
        files = {own: x.read_bytes() for own, x in (paths or {"tokenizer.json": path}).items()}
        for own in files.keys() - {"tokenizer.model"}:
            refuse_lfs_pointer(files[own], f"The {own} of {name}")
        config = json.loads(files.pop(_CONFIG, b"{}"))
        if ids and "vocab.txt" not in files:
            # Written into its files, which a run keeps and an export passes on.
            folder = TokenizerFiles(files, config)
            theirs = folder.subwords()
            chosen = {f"{role}_token": theirs.id_to_token(id) for role, id in ids.items()}
            files.pop("special_tokens_map.json", None)
            files[_SETTINGS] = json.dumps(folder.settings | chosen, indent=2).encode()
    return tokenizer_from(files, config, name)


def _download(name: str) -> Path:
    problem = "it has not the form of a hub name"
    if on_hub := re.fullmatch(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?<!\.json)(?:@(.+))?", name):
        from huggingface_hub import snapshot_download

        try:
            wanted = [*FILES, _CONFIG]
            return Path(snapshot_download(on_hub[1], revision=on_hub[2], allow_patterns=wanted))
        except Exception as error:  # The hub's errors, its HTTP client's and the disk's.
            problem = str(error).strip().partition("\n")[0]
    raise InputError(
        f"data.tokenizer={name} is no folder or file here, and cannot be downloaded from the hub "
        f"({problem}). Check the name and the connection. If it is gated, run `hf auth login`."
    )
