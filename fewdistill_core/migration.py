"""What earlier format versions stored, in today's terms. The files themselves are never rewritten."""

from collections.abc import Mapping
from typing import Any

# The `data` settings that version 2 added, at the values under which version 1 worked.
FRAMING_OF_VERSION_ONE = {"framing": "centre", "warp": 0.0}
DATA_OF_VERSION_ONE = FRAMING_OF_VERSION_ONE | {
    "balance": False,
    "near_copies": False,
    "train_on_all": False,
    "rules_version": 1,
}
OTHERS_OF_VERSION_ONE: dict[str, Any] = {
    "teacher": {"frozen_at": None, "first_takes_all": False},
    "meta_distiller": {
        "start_from_probe": False,
        "blocks": None,
        "judged_on": "same_images",
        "weigh_images": False,
        "self_train": True,
    },
}


def migrated_config(config: Mapping[str, Any], data: Mapping[str, Any]) -> dict[str, Any]:
    """Of a run or a comparison. One of version 1 gains the settings that it lacks, with these for `data`."""
    if not isinstance(config.get("data"), dict) or not is_version_one(set(config["data"])):
        return dict(config)
    added = OTHERS_OF_VERSION_ONE | {"data": {**data, "labels": None, "from_run": None}}
    sections = {
        name: {**own, **config[name]} for name, own in added.items() if isinstance(config.get(name), dict)
    }
    return {
        "max_ms": None,
        "max_mb": None,
        "choice": None,
        "automatic": None,
        "onnx": False,
        "correct_labels": False,
        **config,
        **sections,
    }


def migrated_manifest(manifest: Mapping[str, Any]) -> dict[str, Any]:
    if manifest["format_version"] > 1:
        return dict(manifest)
    kept = {key: value for key, value in manifest["preprocessing"].items() if key != "resize"}
    preprocessing = {
        "centre_crop": 1.0,
        **kept,
        "framing": "centre",
        "value_range": None,
        "by_file": True,
        "jpeg_side": None,
    }
    normalisation = {key: kept[key] for key in ("mean", "std") if key in kept}
    architecture = manifest["architecture"] | normalisation
    return migrated_provenance(manifest) | {"preprocessing": preprocessing, "architecture": architecture}


def migrated_provenance(provenance: Mapping[str, Any]) -> dict[str, Any]:
    """Of an artifact or a checkpoint."""
    settings = provenance.get("settings", {})
    if is_version_one({key.removeprefix("data.") for key in settings}):
        added = OTHERS_OF_VERSION_ONE | {"data": DATA_OF_VERSION_ONE}
        settings = (
            settings
            | {"correct_labels": False}
            | {f"{name}.{key}": value for name, own in added.items() for key, value in own.items()}
        )
    return {**provenance, "settings": settings}


def is_version_one(data_settings: set[str]) -> bool:
    """From the names in a resolved `data` section."""
    return {
        "centre_crop",
        "bit_depth",
        "colour_jitter",
    } <= data_settings and "rules_version" not in data_settings


def migrated_checkpoint(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """In version 1, the learner held the linear map of the embedding's loss."""
    weights = checkpoint["state_dict"]
    for name in [name for name in weights if name.startswith("learner.embedding_map.")]:
        weights[name.replace("learner.embedding_map", "losses.embedding.linear_maps.external")] = weights.pop(
            name
        )
    return checkpoint
