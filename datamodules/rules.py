"""How each format version listed and split images. A stored run keeps its version's rules."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rules:
    knows_kin: bool = True  # near-copies, groups and masks; also whole-image hashes and one deep scale
    reads_layouts: bool = True  # wrapped folders, label files within a folder, and loosely written manifests
    reads_exports: bool = True  # label files by any name, `no_label`, and datasets of several products
    finds_groups: bool = True  # in columns such as patient_id, and among turned copies
    scores_copies: bool = True  # or only one of each set is held out
    follows_images: bool = True  # added labels outlast moved files, `per_class` and `classes`


_VERSION_2 = Rules(reads_exports=False, finds_groups=False, scores_copies=False, follows_images=False)
RULES = {1: Rules(*[False] * 6), 2: _VERSION_2, 3: Rules()}
