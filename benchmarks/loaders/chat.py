"""A JSONL file of chats to token ids, once through: plait's `chat`, and `datasets.map` with `apply_chat_template`."""

import itertools
import json
import random
import shutil

from benchmarks.job import CORPUS, ROWS, TOKENIZER, Job

CHATS = 12_000
FOLDER = CORPUS / "chats"
TURNS = (1, 1, 1, 2, 2, 3, 4, 6)  # of the assistant
TEMPLATE = """
{%- if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\\n' + message.content | trim }}
    {%- for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""


def chat_of(texts, rng):
    """One chat in five begins with a tool call."""
    messages = []
    for text in itertools.islice(texts, rng.choice(TURNS)):
        cut = rng.randint(40, 400)
        messages += [{"role": "user", "content": text[:cut]}, {"role": "assistant", "content": text[cut : cut * 4]}]
    if rng.random() > 0.2:
        return {"messages": messages, "tools": None}
    call = {"type": "function", "function": {"name": "search", "arguments": {"query": messages[0]["content"][:40]}}}
    messages[1:1] = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "Found."}]
    parameters = {"type": "object", "properties": {"query": {"type": "string", "description": "What to find"}}}
    tool = {"name": "search", "description": "Searches the manual", "parameters": parameters}
    return {"messages": messages, "tools": json.dumps([{"type": "function", "function": tool}])}


def write():
    """The chats, cut from the corpus's prose, and GPT-2's tokenizer with ChatML's tokens."""
    import tokenizers

    FOLDER.mkdir(exist_ok=True)
    tokenizer = tokenizers.Tokenizer.from_file(str(TOKENIZER))
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer.save(str(FOLDER / "tokenizer.json"))
    (FOLDER / "chat_template.jinja").write_text(TEMPLATE)
    rng, files = random.Random(0), Job("jsonl").folder("prose").glob("part-*")
    texts = (json.loads(line)["text"] for file in sorted(files) for line in file.read_bytes().splitlines())
    (FOLDER / "chats.jsonl").write_text("".join(json.dumps(chat_of(texts, rng)) + "\n" for _ in range(CHATS)))


def with_plait():
    """Gives a function that yields each batch's number of tokens. plait also makes labels, which the peer does not."""
    import plait

    data = plait.read(FOLDER / "chats.jsonl").chat(FOLDER).select_columns(["input_ids", "labels"])
    return lambda: (sum(map(len, batch["input_ids"])) for batch in plait.Loader(data, ROWS))


def with_datasets(workers=0, batched=False):
    """The file is converted to Arrow before the clock starts."""
    import datasets
    import pyarrow.compute as pc
    import transformers

    datasets.disable_progress_bars()
    shutil.rmtree(FOLDER / "datasets", ignore_errors=True)  # with the last run's results
    data = datasets.Dataset.from_json(str(FOLDER / "chats.jsonl"), cache_dir=str(FOLDER / "datasets"))
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(FOLDER)

    def apply(messages, tools, **options):
        return tokenizer.apply_chat_template(messages, tools and json.loads(tools), **options)

    def one(messages, tools):
        return {"input_ids": apply(messages, tools)["input_ids"]}

    def many(*columns):
        texts = [apply(*row, tokenize=False) for row in zip(*columns, strict=True)]
        return {"input_ids": tokenizer(texts, add_special_tokens=False, return_attention_mask=False)["input_ids"]}

    def run():
        columns = ["messages", "tools"]
        options = {"batched": batched, "num_proc": workers or None, "new_fingerprint": "chats"}
        made = data.map(many if batched else one, input_columns=columns, remove_columns=columns, **options)
        yield pc.sum(pc.list_value_length(made.data.column("input_ids"))).as_py()

    return run
