"""The names in a saved model's folder: which files to upload last, and which old ones to delete."""

import json
import posixpath
import re
from collections.abc import Callable, Collection, Mapping

_INDEX = re.compile(r"(?P<stem>.+?)(?P<kind>\.[^.]+)?\.index(?P<variant>\.[^.]+)?\.json")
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
_USUAL_MODEL = re.compile(rf"({'|'.join(_SAFETENSORS_STEM.values())})(\..+)?\.safetensors")

# Indexes of TensorFlow's checkpoints, of torch.distributed's and of tffs's own.
_OTHER_INDEX = re.compile(r".*\.index|.*\.metadata|.*\.ranks\.json")
_RANKS_FOLDER = re.compile(r"(.+)\.[0-9a-f]{16}\.ranks")
# Files that tell a reader that the rest, indexes included, is there.
_MANIFEST = re.compile(
    r"(.*[._-])?manifest(\.(json|jsonl|txt|csv|ya?ml))?|.*\.tffs\.json|(model_)?index\.json"
    r"|trainer_state\.json|checkpoint|latest|_success",
    re.IGNORECASE,
)


def upload_order(names: Collection[str]) -> list[list[str]]:
    """The data, then indexes, then manifests, of which those in subfolders come first."""
    folders = (_RANKS_FOLDER.fullmatch(posixpath.dirname(name)) for name in names)
    rank_indexes = {folder[1] for folder in folders if folder}
    waves: dict[tuple[int, int], list[str]] = {}
    for name in names:
        base = posixpath.basename(name)
        if _MANIFEST.fullmatch(base):
            wave = 2, -name.count("/")
        else:
            is_index = _INDEX.fullmatch(base) or _OTHER_INDEX.fullmatch(base)
            wave = int(bool(is_index) or name in rank_indexes), 0
        waves.setdefault(wave, []).append(name)
    return [waves[wave] for wave in sorted(waves)]


def index_names(whole: str) -> list[str]:
    """What the index is called if the file `whole` is sharded. A variant has a second spelling."""
    variant = re.fullmatch(r"(.+)\.([^.]+)\.(safetensors|bin)", whole)
    return [f"{whole}.index.json", *([variant.expand(r"\1.\3.index.\2.json")] if variant else [])]


def whole_name(index: str) -> str | None:
    """The reverse of `index_names`, or None if this is no index's name."""
    match = _INDEX.fullmatch(index)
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
    if not _WHOLE.fullmatch(name) or _SHARD_NUMBER.search(name):
        return None
    stem, _, rest = name.partition(".")
    if stem in _SAFETENSORS_STEM and name.endswith(".bin"):
        return f"{_SAFETENSORS_STEM[stem]}.{rest.removesuffix('bin')}safetensors"
    return name


def superseded(
    new: Collection[str],
    old: Collection[str],
    read_new: Callable[[str], bytes],
    read_old: Callable[[str], bytes],
) -> list[str]:
    """The `old` files of one folder that the `new` ones, which `staged` uploads, replace.

    New shards alone replace nothing, and whatever a new index names stays: other ranks may be
    uploading the rest of the same model.
    """
    models, kept = set(), set(new)
    for name in new:
        if model := model_of(name):
            shards = _shards_in(name, read_new)
            kept |= shards
            if shards or not _INDEX.fullmatch(name):
                models.add(model)
    forms = {name: _shards_in(name, read_old) for name in old if model_of(name) in models}
    replaced = set(replaced_weights(forms, kept))
    # Shards that no index names go only under Hugging Face's names, which are surely not data.
    usual = set(filter(_USUAL_MODEL.fullmatch, models))
    replaced |= {name for name in old if usual & set(map(model_of, _wholes_of_shard(name)[:1]))}
    return sorted(replaced.intersection(old) - kept)


def _wholes_of_shard(name: str) -> list[str]:
    """The file that this may be a shard of: by its name as it is, and without tffs's token."""
    if not _SHARD_NUMBER.search(name):
        return []
    return [_SHARD_NUMBER.sub("", each) for each in (name, _TOKEN.sub("", name))]


def _shards_in(name: str, read: Callable[[str], bytes]) -> set[str]:
    """Empty unless the file is a sound index."""
    try:
        if _INDEX.fullmatch(name):
            return set(map(posixpath.normpath, json.loads(read(name))["weight_map"].values()))
    except (ValueError, LookupError, TypeError, AttributeError, FileNotFoundError):
        pass
    return set()
