"""The library's own trainer is the oracle: on the same batch, a Loader gives the same loss and the same step."""

import dataclasses
import string

import datasets
import pytest
import sentence_transformers as st
import torch
import torch.distributed as dist
import transformers
from sentence_transformers.cross_encoder.losses import BinaryCrossEntropyLoss
from sentence_transformers.sentence_transformer import evaluation, losses, modules
from sentence_transformers.sparse_encoder import losses as sparse
from support.ranks import on_ranks

import plait
from plait.torch.settings import SENTENCE_TRANSFORMERS

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*(deprecated|pin_memory)")]

Ranking = losses.MultipleNegativesRankingLoss


class Mine(plait.torch.Trainer, st.SentenceTransformerTrainer):
    pass


def words(start, count):
    return [
        " ".join(string.ascii_lowercase[(n * n // 3 + n * k) % 26] for k in range(1, 3 + n % 3)) + f" {n}"
        for n in range(start, start + count)
    ]


PAIRS = {"query": words(0, 8), "answer": words(10, 8)}
SCORED = {"b": words(20, 4), "score": [0.1, 0.9, 0.5, 0.3], "a": words(30, 4)}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase, *map(str, range(99))]
    transformers.BertTokenizer({token: at for at, token in enumerate(tokens)}).save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    steady = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "initializer_range": 0.5}
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=len(tokens), architectures=["BertForMaskedLM"], **sizes, **steady)
    transformers.BertForMaskedLM(config).save_pretrained(folder)
    return folder


def model_in(folder, kind=st.SentenceTransformer):
    torch.manual_seed(0)
    return kind(str(folder), device="cpu", local_files_only=True)


def arguments(folder, rows=8, kind=st.SentenceTransformerTrainingArguments, **options):
    usual = {"optim": "sgd", "learning_rate": 0.01, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    quiet = {"use_cpu": True, "disable_tqdm": True, "report_to": [], "save_strategy": "no", "logging_steps": 1}
    sizes = {"per_device_train_batch_size": rows, "per_device_eval_batch_size": rows, "num_train_epochs": 1}
    return kind(str(folder), **usual | quiet | sizes | options)


def outcome(trainer):
    """The loss of the one step, that of an evaluation after it, and the weights."""
    loss, metrics = trainer.train().training_loss, trainer.evaluate()
    evaluated = {name: value for name, value in metrics.items() if name.endswith("_loss")}
    return loss, evaluated, torch.cat([each.detach().flatten() for each in trainer.model.parameters()])


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-3)


def routed(folder):
    query, document = (list(model_in(folder)) for _ in range(2))
    document.append(modules.Dense(16, 16))
    return st.SentenceTransformer(modules=[modules.Router.for_query_document(query, document)], device="cpu")


def splade(model):
    return sparse.SpladeLoss(model, sparse.SparseMultipleNegativesRankingLoss(model), document_regularizer_weight=0.1)


CASES = {
    "pairs": (PAIRS, Ranking, {}),
    "scores, by the default loss": (SCORED, None, {"format": "torch"}),
    "classes": ({"text": words(0, 8), "label": [0, 1] * 4}, losses.BatchAllTripletLoss, {"format": "arrow"}),
    "cached": (PAIRS, lambda model: losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=3), {}),
    "prompts": (PAIRS, Ranking, {"prompts": {"query": "q q "}}),
    "routes": (PAIRS, Ranking, {"router_mapping": {"query": "query", "answer": "document"}}),
    "cross": (SCORED, BinaryCrossEntropyLoss, {"base": st.CrossEncoderTrainer}),
    "sparse": (PAIRS, splade, {"base": st.SparseEncoderTrainer}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_batch_has_the_loss_and_the_step_of_the_library_s_own_trainer(case, bert, tmp_path):
    columns, loss, options = CASES[case]
    options = dict(options)
    base, format = options.pop("base", st.SentenceTransformerTrainer), options.pop("format", "numpy")

    def trained(kind, train, evaluated):
        model = routed(bert) if case == "routes" else model_in(bert, base.model_class)
        return outcome(kind(model, arguments(tmp_path, 8, base.training_args_class, **options), train, evaluated, loss))

    loaders = (plait.Loader(plait.from_rows(columns), 8, format=format, last=last) for last in (None, "pad"))
    ours = trained(type("Both", (plait.torch.Trainer, base), {}), *loaders)
    assert_same(ours, trained(base, *[datasets.Dataset.from_dict(columns)] * 2))


def mixed(weights=None, per="batch", **options):
    return plait.mix({"pairs": plait.from_rows(PAIRS), "scored": plait.from_rows(SCORED)}, weights, per=per, **options)


LOSSES = {"pairs": Ranking, "scored": losses.CoSENTLoss}
PROMPTS = {"pairs": {"query": "q "}, "scored": "s "}


def test_each_source_has_its_columns_loss_and_prompts_and_weighs_by_its_rows(bert, tmp_path):
    theirs = {"pairs": datasets.Dataset.from_dict(PAIRS), "scored": datasets.Dataset.from_dict(SCORED)}
    args = arguments(tmp_path, prompts=PROMPTS, gradient_accumulation_steps=2, learning_rate=0)
    each = st.SentenceTransformerTrainer(model_in(bert), args, None, dict(theirs), LOSSES).evaluate()
    pairs, scored = each["eval_pairs_loss"], each["eval_scored_loss"]

    data = mixed(label="source").rename_columns({"source": "origin"})
    evaluated = {
        "pairs": plait.Loader(plait.from_rows(PAIRS), 8),
        "scored": theirs["scored"],
        "all": plait.Loader(data, 8),
    }
    evaluator = evaluation.EmbeddingSimilarityEvaluator(SCORED["a"], SCORED["b"], SCORED["score"])
    loader = plait.Loader(data.shuffle(), {"pairs": 8, "scored": 4}, distinct=True)
    trainer = Mine(model_in(bert), args, loader, evaluated, LOSSES, evaluator)
    loss, metrics, _ = outcome(trainer)
    both = (8 * pairs + 4 * scored) / 12
    assert_same((loss, metrics), (both, {"eval_pairs_loss": pairs, "eval_scored_loss": scored, "eval_all_loss": both}))
    other = trainer.evaluate({"scored": plait.Loader(plait.from_rows(SCORED), 8)})
    assert other["eval_scored_loss"] == pytest.approx(scored, 1e-4) and "eval_scored_spearman_cosine" in other

    trainer.save_model(tmp_path / "saved")
    card = (tmp_path / "saved/README.md").read_text()
    assert "#### pairs" in card and "<code>query</code> and <code>answer</code>" in card and "CoSENTLoss" in card


def test_an_evaluator_needs_no_loader(bert, tmp_path):
    evaluator = evaluation.EmbeddingSimilarityEvaluator(SCORED["a"], SCORED["b"], SCORED["score"])
    loader, args = plait.Loader(plait.from_rows(PAIRS), 8), arguments(tmp_path, eval_strategy="epoch")
    trainer = Mine(model_in(bert), args, loader, loss=Ranking, evaluator=evaluator)
    trainer.train()
    assert any("eval_spearman_cosine" in each for each in trainer.state.log_history)


def run(bert, folder, resume=None):
    """With the negatives of all ranks, and a loss of single rows, a step does not depend on the number of ranks."""
    many = plait.from_rows({"query": words(0, 24), "answer": words(40, 8) * 3})
    data = plait.mix({"pairs": many, "scored": plait.from_rows(SCORED)}, per="batch").shuffle()
    loader = plait.Loader(data, {"pairs": 4, "scored": 2}, distinct=True, last="drop")
    model, ranks = model_in(bert), dist.get_world_size() if dist.is_initialized() else 1
    cached = losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=1, gather_across_devices=True)
    loss = {"pairs": cached, "scored": losses.CosineSimilarityLoss(model)}
    options = {"save_strategy": "steps", "save_steps": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 2}
    args = arguments(folder, 2 // ranks, batch_sampler="no_duplicates", ddp_find_unused_parameters=True, **options)
    held_out = plait.Loader(plait.from_rows(SCORED).take(3), 2, last="pad", distinct=True)
    trainer = Mine(model, args, loader, {"scored": held_out}, loss)
    trainer.train(resume)
    if ranks > 1:
        with pytest.raises(plait.ConfigError, match="gather_across_devices"):
            trainer.evaluate({"pairs": plait.Loader(many, 2, last="pad", distinct=True)})
    history = [each["loss"] for each in trainer.state.log_history if "loss" in each]
    return history, trainer.evaluate()["eval_scored_loss"], torch.from_numpy(model.encode(words(0, 4)))


def test_two_ranks_train_as_one_does_and_one_goes_on_from_their_checkpoint(bert, tmp_path):
    whole = run(bert, tmp_path / "one")
    assert len(whole[0]) > 4
    assert_same(on_ranks(2, run, bert, tmp_path / "two")[0], whole)
    assert_same(run(bert, tmp_path / "resumed", str(tmp_path / "two/checkpoint-2")), whole)


def test_what_would_train_on_other_batches_is_refused_and_the_advice_works(bert, tmp_path):
    model, pairs = model_in(bert), plait.from_rows(PAIRS)
    by_row, with_ids = plait.mix({"pairs": pairs, "scored": pairs}), plait.from_rows({**PAIRS, "id": words(0, 8)})
    equal = mixed({"pairs": 1, "scored": 1}, until="first")

    def train(data, loss=Ranking, loader=(), **options):
        data = data if isinstance(data, dict) else plait.Loader(data, 8, **dict(loader))
        return Mine(model, arguments(tmp_path, **options), data, loss=loss).train().global_step

    for message, data, options in [
        ('per="batch"', by_row, {"loss": LOSSES}),
        ('per="batch"', pairs, {"loss": LOSSES}),
        ('per="batch"', by_row, {"prompts": {"pairs": "q "}}),
        ('per="batch"', pairs, {"router_mapping": {"pairs": {"query": "query"}}}),
        ('per="batch"', {"pairs": plait.Loader(pairs, 8)}, {}),
        (r"no loss for \['scored'\]", mixed(), {"loss": {"pairs": Ranking}}),
        (r"select_columns\(\['query', 'answer'\]\)", with_ids, {}),
        (r"\['year'\] hold ids or numbers", plait.from_rows({**PAIRS, "year": range(8)}), {}),
        ("reserves", plait.from_rows({**PAIRS, "dataset_name": words(0, 8)}), {}),
        ("no collate", pairs, {"loader": {"collate": dict}}),
        ("distinct=True", pairs, {"batch_sampler": "no_duplicates"}),
        ("distinct=True", pairs, {"batch_sampler": "no_duplicates", "loader": {"distinct": ["query"]}}),
        ("no other sampler", pairs, {"batch_sampler": "group_by_label", "loader": {"distinct": True}}),
        ('until="first"', mixed(), {"multi_dataset_batch_sampler": "round_robin", "loss": LOSSES}),
    ]:
        with pytest.raises(plait.ConfigError, match=message):
            train(data, **options)
    with pytest.raises(plait.DataError, match="row 7 has no value in 'answer'"):
        train(plait.from_rows({**PAIRS, "answer": [*words(0, 7), None]}))
    assert train(with_ids.select_columns(["query", "answer"]), loader={"distinct": True}, batch_sampler="no_duplicates")
    assert train(equal, LOSSES, multi_dataset_batch_sampler="round_robin")


def test_every_setting_is_known():
    usual = {field.name for field in dataclasses.fields(transformers.TrainingArguments)}
    for config in (
        st.SentenceTransformerTrainingArguments,
        st.CrossEncoderTrainingArguments,
        st.SparseEncoderTrainingArguments,
    ):
        added = {field.name for field in dataclasses.fields(config)} - usual
        assert added == {*SENTENCE_TRANSFORMERS, "prompts", "router_mapping", "learning_rate_mapping", "warmup_ratio"}
