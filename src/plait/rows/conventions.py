"""What training code expects of a batch's columns."""

IGNORED = -100  # the label that PyTorch's and Hugging Face's losses leave out
VALID = "_valid"  # the column in which last="pad" marks the real rows
