"""Which stored vectors a job may take."""

import pytest
import torch

from fewdistill_core.features.embeddings import Embeddings
from fewdistill_core.features.shelf import Shelf
from fewdistill_core.images.reading import Reader


@pytest.mark.parametrize("stored_int8", [False, True])
def test_vectors_made_in_int8_do_not_pass_for_float(tmp_path, stored_int8):
    def shelf(is_int8):
        return Shelf("weights", is_int8, Reader(), 32, [tmp_path], tmp_path)

    shelf(stored_int8).add([Embeddings(["ab" * 16], torch.ones(1, 4).half(), [4])])
    assert (len(shelf(False).parts), len(shelf(True).parts)) == (not stored_int8, 1)
