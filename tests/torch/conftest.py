from importlib.util import find_spec

# These tests need the frameworks, which the core's do not.
if not all(map(find_spec, ["torch", "transformers", "accelerate", "lightning"])):
    collect_ignore_glob = ["test_*.py"]
