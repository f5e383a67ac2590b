"""A chat tokenizer that needs no download, with a token for each character of ASCII."""

import itertools
import json

SPECIALS = ["<system>", "<user>", "<assistant>", "<tool>", "<end>", "<stop>"]
TOKENS = [*map(chr, range(128)), *SPECIALS]
TAGGED = (
    "{{ tools | tojson if tools }}{{ mood }}{% for m in messages %}<{{ m.role }}>{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}<end>{% endgeneration %}"
    "{% else %}{{ m.content }}<end>{% endif %}{% endfor %}{{ '<assistant>' if add_generation_prompt }}"
)
PLAIN = TAGGED.replace("{% generation %}", "").replace("{% endgeneration %}", "")


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def tokenizer_in(folder, template, **config):
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    file = {
        "version": "1.0",
        "added_tokens": [{"id": TOKENS.index(each), "content": each, **flags} for each in SPECIALS],
        "model": {"type": "BPE", "vocab": {token: at for at, token in enumerate(TOKENS)}, "merges": []},
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(file))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    if template is not None:
        (folder / "chat_template.jinja").write_text(template)
    return folder


def write(folder, rows):
    folder.mkdir(exist_ok=True)
    (folder / "chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "chats.jsonl"


def by_transformers(folder, messages, **options):
    import transformers

    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    return tokenizer.apply_chat_template(messages, return_dict=True, **options)["input_ids"]


def responses(row):
    """The text of each run of labels."""
    runs = itertools.groupby(row["labels"], lambda label: label != -100)
    return ["".join(TOKENS[label] for label in run) for labelled, run in runs if labelled]
