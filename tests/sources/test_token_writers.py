"""Token files from the writers of megatron-core and datatrove, against their own readers."""

import numpy as np
import pytest
from support.tokens import documents_for, ids

import plait

pytestmark = pytest.mark.slow

DOCUMENTS = documents_for("raw", [700, 0, 31, 2000] * 100)


@pytest.mark.parametrize("multimodal", [False, True])
@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16, np.uint16, np.int32, np.int64, np.float32, np.float64])
def test_megatron_s_files_read_as_megatron_reads_them(dtype, multimodal, tmp_path):
    from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder

    part, whole = f"{tmp_path}/part", f"{tmp_path}/web_text_document"
    builder = IndexedDatasetBuilder(f"{part}.bin", dtype, multimodal)
    for document in DOCUMENTS:
        sentences = [len(each) for each in np.array_split(document, 1 + len(document) % 3)]
        builder.add_document(np.array(document).astype(dtype), sentences, [0] * len(sentences))
    builder.finalize(f"{part}.idx")
    merger = IndexedDatasetBuilder(f"{whole}.bin", dtype, multimodal)
    merger.add_index(part)
    merger.add_index(part)
    merger.finalize(f"{whole}.idx")

    theirs = IndexedDataset(whole, multimodal)
    sequences = [theirs[number][0] if multimodal else theirs[number] for number in range(len(theirs))]
    starts = theirs.document_indices
    expected = [np.concatenate(sequences[starts[n] : starts[n + 1]]).tolist() for n in range(len(starts) - 1)]
    dataset = plait.read_tokens(whole)
    assert len(expected) == 2 * len(DOCUMENTS) and ids(dataset) == expected
    assert dataset.schema.field("input_ids").type.value_type.to_pandas_dtype() == dtype


@pytest.mark.parametrize("token_size", [2, 4])
def test_datatrove_s_files_read_as_datatrove_reads_them(token_size, tmp_path):
    from datatrove.pipeline.tokens.tokenizer import TokenizedFile
    from datatrove.utils.dataset import DatatroveFileDataset

    file = TokenizedFile(str(tmp_path), "a.ds", True, True, None, "org/name", True, token_size)
    for document in DOCUMENTS:
        file.write(document, np.array(document) % 2)
    file.close()
    file.write_final_metadata(filename="merged.ds")  # the merger leaves the totals under such a name

    masks = [[token % 2 for token in document] for document in DOCUMENTS]
    assert [(row["input_ids"], row["loss_mask"]) for row in plait.read_tokens(tmp_path)] == list(
        zip(DOCUMENTS, masks, strict=True)
    )
    theirs = DatatroveFileDataset(f"{tmp_path}/a.ds", 512, token_size)
    expected = [theirs[number]["input_ids"].tolist() for number in range(len(theirs))]
    assert ids(plait.read_tokens(tmp_path, length=513)) == expected
