from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.stats import binomtest
from sklearn.metrics import accuracy_score, balanced_accuracy_score, roc_auc_score

from fewdistill_core.answers import Answers
from fewdistill_core.scores import separation
from fewdistill_core.tasks.judging import verdict_on
from fewdistill_core.verdict import Verdict, warning_of


def answers(*classes):
    """From each class's (right, wrong) counts."""
    labels = torch.arange(len(classes)).repeat_interleave(torch.tensor([sum(own) for own in classes]))
    misses = torch.cat([torch.tensor([0] * right + [1] * wrong, dtype=torch.int64) for right, wrong in classes])
    return Answers.of(F.one_hot((labels + misses) % len(classes), len(classes)).float(), labels)


def verdict(**splits):
    saved = {
        key: own for split, counts in splits.items() for key, own in answers(*counts).tensors(split).items()
    }
    return verdict_on(saved, "abcd"[: len(next(iter(splits.values())))])


@pytest.mark.parametrize(
    ("splits", "word", "said"),
    [
        ({"test": [(45, 5), (40, 10)]}, "usable", "is 85.0%"),
        ({"test": [(1, 249), (150, 2)]}, "guessing", "hardly ever finds a"),
        ({"test": [(950, 0), (0, 50)]}, "guessing", "does not beat the 50.0%"),  # 95% of them are right
        ({"cross_validated": [(60, 40), (62, 38)]}, "doubtful", "little above"),
        ({"test": [(50, 0), (50, 0), (50, 0), (0, 6)]}, "doubtful", "hardly ever finds d"),
        (
            {"test": [(83, 17)] * 3, "cross_validated": [(39, 1)] * 3},
            "doubtful",
            "another place, time or camera",
        ),
        ({"test": [(99, 1)] * 3, "cross_validated": [(25, 15)] * 3}, "doubtful", "training labels are wrong"),
        ({"test": [(88, 12)] * 3, "cross_validated": [(33, 7)] * 3}, "usable", "300 test images"),
        ({"test": [(2, 0), (1, 1)], "cross_validated": [(45, 5)] * 2}, "doubtful", "too few test images"),
        ({"test": [(30, 0), (0, 0)]}, "doubtful", "nothing shows that it works"),
        ({"cross_validated": [(20, 0), (20, 0), (0, 0)]}, "usable", "No image of c could be held out"),
    ],
)
def test_the_verdict_follows_the_evidence_and_only_a_bad_one_is_repeated(splits, word, said):
    found = verdict(**splits)
    assert found.word == word and said in str(found) and Verdict.stored(found.entries()) == found
    assert warning_of(found.entries()) == ("" if word == "usable" else str(found))


def test_unrelated_images_get_wilsons_interval():
    expected = binomtest(70, 90).proportion_ci(method="wilson")
    assert answers((50, 10), (20, 10)).accuracy == pytest.approx((70 / 90, *expected), abs=1e-6)


def test_copies_share_one_vote():
    torch.manual_seed(0)
    copies = torch.randint(30, (100,))
    found = replace(Answers.of(torch.randn(100, 3), copies % 3), copies=copies, groups=copies)
    scored = found.labels, found.logits.argmax(1)
    weights = 1 / copies.bincount()[copies]
    assert found.accuracy.value == pytest.approx(accuracy_score(*scored, sample_weight=weights))
    assert found.balanced.value == pytest.approx(balanced_accuracy_score(*scored, sample_weight=weights))
    assert found.independent_images == pytest.approx(len(copies.unique()))


@pytest.mark.parametrize("per_group", [1, 6])
def test_the_balanced_interval_holds_the_truth_for_lopsided_classes_whose_groups_fail_together(per_group):
    torch.manual_seed(0)
    groups = torch.arange(60).repeat_interleave(per_group)
    labels, covered = (groups < 12).long(), []
    for _ in range(300):
        misses = (torch.rand(60) < 0.3).long()[groups]
        share = replace(Answers.of(F.one_hot(labels ^ misses, 2), labels), groups=groups).balanced
        covered.append(share.low < 0.7 < share.high)
    assert 0.91 < np.mean(covered) < 0.99


def test_separation_is_the_auroc_with_ties():
    torch.manual_seed(0)
    members = torch.rand(80) < 0.3
    scores = (torch.randn(80) + members).round()
    assert separation(scores, members, torch.arange(80))[0] == pytest.approx(roc_auc_score(members, scores))
