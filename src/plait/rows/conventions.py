"""What training code expects of a batch's columns."""

IGNORED = -100  # the label that PyTorch's and Hugging Face's losses leave out
VALID = "_valid"  # the column in which last="pad" marks the real rows
BOUNDARIES = ("position_ids", "segment_ids")  # the columns in which `pack` marks the documents of a row
# Hugging Face's causal models shift `labels`, unless they get this too. In a batch it is `labels` under another name.
SHIFTED = "shift_labels"
# With a cache, which is their default, those models let the documents of a row see each other.
USE_CACHE = "use_cache"
