"""The names in a saved model's folder: which old weights a new model replaces."""

import json
import posixpath
import re
from collections.abc import Callable, Collection, Mapping

from tffs.core.tree import SHARD_INDEX

_WHOLE = re.compile(r".+\.(safetensors|bin|pt|pth|h5|msgpack)")
_SHARD_NUMBER = re.compile(r"-\d{5,}-of-\d{5,}(?=\.)")
# tffs adds these digits to a shard's name if the plain name is in use.
_TOKEN = re.compile(r"-[0-9a-f]{8}(?=-\d{5,}-of-)")

# Hugging Face's stems for the same weights in two formats. It loads the safetensors first.
_SAFETENSORS_STEM = {
    "pytorch_model": "model",
    "adapter_model": "adapter_model",
    "diffusion_pytorch_model": "diffusion_pytorch_model",
}
_USUAL_MODELS = {("bin", stem) for stem in _SAFETENSORS_STEM} | {
    ("safetensors", stem) for stem in _SAFETENSORS_STEM.values()
}


def index_names(whole: str) -> list[str]:
    """What the index is called if the file `whole` is sharded. A variant has a second spelling."""
    variant = re.fullmatch(r"(.+)\.([^.]+)\.(safetensors|bin)", whole)
    return [f"{whole}.index.json", *([variant.expand(r"\1.\3.index.\2.json")] if variant else [])]


def whole_name(index: str) -> str | None:
    """The reverse of `index_names`, or None if this is no index's name."""
    match = SHARD_INDEX.fullmatch(index)
    return match.expand(r"\g<stem>\g<variant>\g<kind>") if match else None


def replaced_weights(old: Mapping[str, Collection[str]], new: Collection[str]) -> list[str]:
    """The rule for which files go when a model is replaced, in `save_tensors` and in `staged`.

    `old` has the model's old whole file and indexes, each with the shards that it names. Those
    go, with the shards that are named after the model, unless the `new` model uses them. An index
    that names the new whole file stays.
    """
    replaced = []
    for name, shards in old.items():
        whole = whole_name(name) or name
        if not (whole in shards and whole in new):
            replaced += [name, *(shard for shard in shards if whole in _wholes_of_shard(shard))]
    return [name for name in replaced if name not in new]


def model_of(name: str) -> str | None:
    """One name for the whole files and indexes of the same weights. None for any other file."""
    name = whole_name(name) or name
    return name if _WHOLE.fullmatch(name) and not _SHARD_NUMBER.search(name) else None


def hiding_names(new: Collection[str]) -> list[str]:
    """The files that a loader would take in place of the `new` ones of a folder."""
    names = []
    for name in new:
        if model := model_of(name):
            names.append(model)
            if twin := _safetensors_twin(model):
                names += [twin, *index_names(twin)]
    return sorted(set(names) - set(new))


def superseded(
    new: Collection[str],
    old: Collection[str],
    read_new: Callable[[str], bytes],
    read_old: Callable[[str], bytes],
) -> list[str]:
    """The `old` files of one folder that the `new` ones, which `staged` uploads, replace.

    Those are the other forms of the same file, and safetensors that would hide a new `.bin`. New
    shards alone replace nothing, and whatever a new index names stays: other ranks may be
    uploading the rest of the same model.
    """
    models, kept = set(), set(new)
    for name in new:
        if model := model_of(name):
            shards = _shards_in(name, read_new)
            kept |= shards
            if shards or not SHARD_INDEX.fullmatch(name):
                models |= {model, _safetensors_twin(model) or model}
    forms = {name: _shards_in(name, read_old) for name in old if model_of(name) in models}
    replaced = set(replaced_weights(forms, kept))
    # Shards that no index names go only under Hugging Face's names, which are surely not data.
    usual = set(filter(_is_usual, models))
    replaced |= {name for name in old if usual.intersection(_wholes_of_shard(name)[:1])}
    return sorted(replaced.intersection(old) - kept)


def _safetensors_twin(model: str) -> str | None:
    stem, _, rest = model.partition(".")
    if stem in _SAFETENSORS_STEM and model.endswith(".bin"):
        return f"{_SAFETENSORS_STEM[stem]}.{rest.removesuffix('bin')}safetensors"
    return None


def _is_usual(model: str) -> bool:
    stem, kind = model.partition(".")[0], model.rpartition(".")[2]
    return (kind, stem) in _USUAL_MODELS


def _wholes_of_shard(name: str) -> list[str]:
    """The file that this may be a shard of: by its name as it is, and without tffs's token."""
    if not _SHARD_NUMBER.search(name):
        return []
    return [_SHARD_NUMBER.sub("", each) for each in (name, _TOKEN.sub("", name))]


def _shards_in(name: str, read: Callable[[str], bytes]) -> set[str]:
    """Empty unless the file is a sound index that may be read."""
    try:
        if SHARD_INDEX.fullmatch(name):
            return set(map(posixpath.normpath, json.loads(read(name))["weight_map"].values()))
    except (ValueError, LookupError, TypeError, AttributeError, FileNotFoundError, PermissionError):
        pass
    return set()
