import torch

from fewdistill_core.images.symmetry import class_products, is_harmless


def features(classes, per_class, distance=1.0):
    random = torch.Generator().manual_seed(0)
    labels = torch.arange(classes).repeat(per_class)
    centres = distance * torch.randn(classes, 500, generator=random)
    return centres[labels], *torch.randn(2, len(labels), 500, generator=random), labels


def test_products_leave_out_an_image_with_itself():
    rows, labels = torch.randn(7, 3), torch.tensor([0, 1, 0, 1, 1, 0, 1])
    pairs = [(i, j) for i in range(7) for j in range(7) if i != j]
    expected = [
        [
            torch.stack([rows[i] @ rows[j] for i, j in pairs if (labels[i], labels[j]) == (a, b)]).mean()
            for b in (0, 1)
        ]
        for a in (0, 1)
    ]
    torch.testing.assert_close(class_products(rows, labels), torch.tensor(expected))


def test_one_pair_of_mirror_images_among_many_classes_forbids_the_change():
    centres, plain, changed, labels = features(40, 5)
    assert is_harmless([centres + plain], [centres + changed], labels)
    side = 0.35 * centres[0] * ((labels == 38).float() - (labels == 39).float())[:, None]
    centres[labels == 39] = centres[labels == 38]
    assert not is_harmless([centres + plain + side], [centres + changed - side], labels)


def test_too_few_images_or_classes_that_nothing_tells_apart_are_doubt():
    for centres, plain, changed, labels in (features(2, 4), features(2, 20, distance=0)):
        assert not is_harmless([centres + plain], [centres + changed], labels)
