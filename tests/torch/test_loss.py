"""The loss is the oracle: however documents are packed and collated, it is theirs one by one, or the run is refused."""

import itertools
import random
from typing import NamedTuple

import pytest
import torch
import transformers
import trl
from support.chats import TAGGED, TOKENS, assistant, tokenizer_in, user
from torch.nn.functional import cross_entropy

import plait

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*(deprecated|pin_memory)")]

SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
WHOLE = 160  # room for all documents, so that concat cuts none
PACKS = {
    "none": None,
    "default": {"length": WHOLE, "pad_id": 0},
    "best fit": {"length": 24, "method": "best_fit"},
    "concat with boundaries": {"length": WHOLE, "method": "concat", "pad_id": 0, "boundaries": True},
}
COLLATES = {"none": None, "pad": plait.Pad(0), "pad further": plait.Pad(0, multiple=7), "flatten": plait.Flatten()}
SOURCES = ["chat", "chat, mapped", "text", "text with labels", "loss mask", "chats and text"]


class Case(NamedTuple):
    source: str
    pack: str
    labels: str | None
    collate: str

    @property
    def is_joined(self):
        """Concat without boundaries: the documents are one text."""
        return self.pack == "default" and not self.source.startswith("chat")

    @property
    def is_refused(self):
        has_labels = self.labels or self.collate == "flatten" or self.source not in ("text", "loss mask")
        is_ragged = self.pack == self.collate == "none"
        return not has_labels or is_ragged or (self.is_joined and self.collate == "flatten")


CASES = [Case(*each) for each in itertools.product(SOURCES, PACKS, [None, "next"], COLLATES)]
CASES = [case for case in CASES if case.labels is None or case.pack != "none"]


class SFT(plait.torch.Trainer, trl.SFTTrainer):
    pass


def llama(**options):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=len(TOKENS), initializer_range=0.5, **SIZES, **options)
    return transformers.LlamaForCausalLM(config)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return tokenizer_in(tmp_path_factory.mktemp("tokenizer"), TAGGED, eos_token="<end>", pad_token="<stop>")


def documents(source, tokenizer, rng):
    def text():
        return "".join(rng.choices("abcdefg ", k=rng.randint(1, 7)))

    if source == "chats and text":
        return plait.mix({name: documents(name, tokenizer, rng).take(3) for name in ("chat", "text")})
    if source.startswith("chat"):
        data = plait.from_rows([{"messages": [user(text()), assistant(text())]} for _ in range(6)]).chat(tokenizer)
        return data.map(dict) if source == "chat, mapped" else data
    data = plait.from_rows({"text": [text() + text() for _ in range(6)]}).tokenize(tokenizer)
    if source == "loss mask":
        return plait.from_rows([{**row, "loss_mask": [token % 3 > 0 for token in row["input_ids"]]} for row in data])
    return data.map(lambda row: {**row, "labels": row["input_ids"]}) if source == "text with labels" else data


@torch.no_grad()
def one_by_one(model, data, is_joined=False):
    pairs = []
    for row in data:
        labels, mask = row.get("labels", row["input_ids"]), row.get("loss_mask", itertools.repeat(1))
        pairs.append((row["input_ids"], [label if kept else -100 for label, kept in zip(labels, mask, strict=False)]))
    if is_joined:
        pairs = [[list(itertools.chain(*each)) for each in zip(*pairs, strict=True)]]
    logits = torch.cat([model(torch.tensor([ids])).logits[0, :-1] for ids, _ in pairs])
    return float(cross_entropy(logits, torch.tensor([label for _, labels in pairs for label in labels[1:]])))


def loader_of(case, data, **options):
    """All its rows are one batch."""
    if PACKS[case.pack]:
        data = data.pack(**PACKS[case.pack], labels=case.labels)
    return plait.Loader(data, len(list(data)), format="torch", collate=COLLATES[case.collate], **options)


def trainer_of(model, loader, folder, evaluated=None, kind=plait.torch.Trainer, tokenizer=None, **options):
    rows = plait.torch.hosting.settings_of(loader).batch_size
    options |= {"per_device_train_batch_size": rows, "per_device_eval_batch_size": rows, "max_steps": 1}
    options |= {"learning_rate": 0, "use_cpu": True, "disable_tqdm": True, "report_to": [], "save_strategy": "no"}
    datasets = {"train_dataset": loader, "eval_dataset": evaluated}
    if kind is not SFT:
        return kind(model, transformers.TrainingArguments(str(folder), **options), **datasets)
    args = trl.SFTConfig(str(folder), bf16=False, gradient_checkpointing=False, **options)
    return SFT(model, args=args, processing_class=transformers.AutoTokenizer.from_pretrained(tokenizer), **datasets)


def test_a_plain_call_has_the_loss_of_the_documents_one_by_one(tokenizer):
    model = llama()
    for seed, case in enumerate(random.Random(0).sample(CASES, 80)):
        if case.pack == case.collate == "none":
            continue  # its lists are no tensors
        data = documents(case.source, tokenizer, random.Random(seed))
        try:
            [batch] = loader_of(case, data)
            loss = model(**batch).loss
        except plait.ConfigError:
            loss = None
        assert (loss is None) == case.is_refused, case
        assert loss is None or loss.item() == pytest.approx(one_by_one(model, data, case.is_joined), 1e-5), case


@pytest.mark.parametrize(("kind", "count"), [(plait.torch.Trainer, 30), (SFT, 8)])
def test_a_trainer_has_the_loss_of_the_documents_one_by_one(kind, count, tokenizer, tmp_path):
    rng = random.Random(count)
    for case in rng.sample(CASES, count):
        model, data = llama(), documents(case.source, tokenizer, rng)
        expected = pytest.approx(one_by_one(model, data, case.is_joined), 1e-5)
        try:
            loaders = loader_of(case, data), loader_of(case, data, last="pad")
            trainer = trainer_of(model, loaders[0], tmp_path, loaders[1], kind, tokenizer, use_cache=rng.random() < 0.5)
            loss = trainer.train().training_loss
        except plait.ConfigError:
            assert case.is_refused, case
        else:
            assert loss == expected and trainer.evaluate()["eval_loss"] == expected and not case.is_refused, case


@pytest.mark.parametrize("collate", COLLATES)
def test_labels_that_are_made_after_packing_stay_within_their_documents(collate, tokenizer, tmp_path):
    model, data = llama(), documents("text", tokenizer, random.Random(0))
    packed = data.pack(24, method="best_fit").map(lambda row: {**row, "labels": row["input_ids"]})
    loader = plait.Loader(packed, len(list(packed)), format="torch", collate=COLLATES[collate])
    expected = pytest.approx(one_by_one(model, data), 1e-5)
    assert trainer_of(model, loader, tmp_path).train().training_loss == expected
    loader.seek(0)
    assert collate == "none" or model(**next(iter(loader))).loss.item() == expected


def test_shifted_labels_have_the_right_loss_on_cut_documents_and_in_any_loss(tokenizer, tmp_path):
    packed, model = documents("text", tokenizer, random.Random(0)).pack(5, labels="next"), llama()
    batch = next(iter(plait.Loader(packed, 4, format="torch")))
    logits, labels = model(batch["input_ids"]).logits.detach(), batch["labels"]

    def loss_of(kind=plait.torch.Trainer, **options):
        return trainer_of(model, plait.Loader(packed, 4, format="torch"), tmp_path, kind=kind, **options).train()[1]

    class OwnLoss(plait.torch.Trainer):
        def compute_loss(self, model, inputs, **_):
            return cross_entropy(model(inputs["input_ids"]).logits.mT, inputs["labels"])

    class Wrapping(plait.torch.Trainer):
        def compute_loss(self, *args, **options):
            return super().compute_loss(*args, **options)

    assert loss_of() == pytest.approx(loss_of(OwnLoss)) == cross_entropy(logits.mT, labels).item()
    smoothed = cross_entropy(logits[:, :-1].mT, labels[:, :-1], label_smoothing=0.1)
    assert loss_of(label_smoothing_factor=0.1) == loss_of(Wrapping, label_smoothing_factor=0.1)
    assert loss_of(label_smoothing_factor=0.1) == pytest.approx(smoothed.item())

    def collate(batch):
        return {name: torch.tensor(batch[name]) for name in ("input_ids", "labels")}

    own = plait.Loader(packed, 4, format="python", collate=collate)
    assert trainer_of(model, own, tmp_path).train().training_loss == loss_of()


def test_packed_documents_that_have_lost_their_boundaries_are_refused(tokenizer, tmp_path):
    data = documents("chat", tokenizer, random.Random(0))

    def train(**options):
        packed = data.pack(WHOLE, **options).select_columns(["input_ids", "labels"])
        return trainer_of(llama(), plait.Loader(packed, 1, format="torch"), tmp_path).train()

    with pytest.raises(plait.ConfigError, match="lacks position_ids"):
        train()
    assert train(boundaries=False).global_step == 1


def test_no_token_is_predicted_from_padding_on_the_left(tokenizer, tmp_path):
    model, data = llama(), documents("text with labels", tokenizer, random.Random(0))
    loader = plait.Loader(data, 6, format="torch", collate=plait.Pad(0, side="left"))
    assert trainer_of(model, loader, tmp_path).train().training_loss == pytest.approx(one_by_one(model, data), 1e-5)


def test_flash_attention_is_told_where_the_documents_of_each_row_begin(tokenizer, tmp_path):
    """A stand-in takes its place, which like it sees only these arguments, and no mask or positions."""

    def attention(module, query, key, value, mask, cu_seq_lens_q=None, **_):
        rows, _, length, _ = query.shape
        edges = torch.arange(rows + 1) * length if cu_seq_lens_q is None else cu_seq_lens_q
        parts = (each.transpose(0, 1).flatten(1, 2).split(edges.diff().tolist(), 1) for each in (query, key, value))
        outputs = [
            torch.nn.functional.scaled_dot_product_attention(*each, is_causal=True) for each in zip(*parts, strict=True)
        ]
        return torch.cat(outputs, 1).transpose(0, 1).unflatten(0, (rows, length)), None

    transformers.AttentionInterface.register("stand_in_for_flash", attention)
    model, data = llama(), documents("chat", tokenizer, random.Random(0))
    expected = pytest.approx(one_by_one(model, data), 1e-5)
    model.config._attn_implementation = "stand_in_for_flash"
    for collate in COLLATES:
        case = Case("chat", "best fit", None, collate)
        assert trainer_of(model, loader_of(case, data), tmp_path).train().training_loss == expected
    [batch] = loader_of(Case("chat", "best fit", None, "pad"), data)
    parts = plait.microbatches({name: value.to("cpu") for name, value in batch.items()}, count=2, shift=True)
    assert [len(part["input_ids"]) for part in parts] == [2, 3]
    assert (
        sum(model(**part).loss.item() * weight for part, weight in zip(parts, parts.weights(), strict=True)) == expected
    )


MODELS = {
    "Mistral": (None, {"num_key_value_heads": 2}),
    "GPT2": (None, {}),
    "Qwen2": (None, {"num_key_value_heads": 2}),
    "Bloom": ("takes no position_ids", {}),
    "Lfm2": ("has conv layers", {"num_key_value_heads": 2, "layer_types": ["conv"], "use_cache": False}),
    "Roberta": ("makes its attention mask without", {"is_decoder": True}),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_that_cannot_keep_documents_apart_is_refused(name, tokenizer, tmp_path):
    reason, options = MODELS[name]
    sizes = {"vocab_size": len(TOKENS), "initializer_range": 0.5, "eos_token_id": 1, "bos_token_id": 1, **SIZES}
    model = transformers.AutoModelForCausalLM.from_config(getattr(transformers, f"{name}Config")(**sizes, **options))
    data = documents("chat", tokenizer, random.Random(0))
    expected = pytest.approx(one_by_one(model.eval(), data), 1e-5)
    for case in Case("chat", "best fit", None, "none"), Case("chat", "none", None, "flatten"):
        trainer = trainer_of(model, loader_of(case, data), tmp_path, loader_of(case, data))
        if reason is None:
            assert trainer.evaluate()["eval_loss"] == expected
        else:
            with pytest.raises(plait.ConfigError, match=f"{reason}.*collate=plait.Pad"):
                trainer.train()


@pytest.mark.parametrize("label", [[0, 1, 1, 0], [0.5, 1.0, 2.0, 0.0], [True, False, True, True]])
def test_a_column_named_label_is_trained_as_by_the_stock_trainer(label, tmp_path):
    rows = [{"input_ids": [1 + n, 2, 3], "label": each} for n, each in enumerate(label)]
    config = transformers.LlamaConfig(vocab_size=8, pad_token_id=0, num_labels=2 - (label[0] == 0.5), **SIZES)
    model = transformers.LlamaForSequenceClassification(config)
    ours = trainer_of(model, plait.Loader(plait.from_rows(rows), 4, format="torch", collate=plait.Pad(0)), tmp_path)
    stock = transformers.Trainer(model, ours.args, train_dataset=rows)
    assert ours.train().training_loss == pytest.approx(stock.train().training_loss)
