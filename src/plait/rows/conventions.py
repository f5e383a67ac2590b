"""What training code expects of a column of labels."""

IGNORED = -100  # the label that PyTorch's and Hugging Face's losses leave out
