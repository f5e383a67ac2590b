"""Fine-tunes a tiny chat model with the Hugging Face Trainer, and evaluates it exactly on any number of ranks.

    torchrun --nproc-per-node 2 examples/chat.py RUN      # or: python examples/chat.py RUN

Run it again to resume from the last checkpoint in RUN.
"""

import sys

import corpus
import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

import plait
import plait.torch

BATCH, HELD_OUT = 12, 37

# A real model's tokenizer brings its own template.
TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'user' %}Q: {{ m.content }} A:"
    "{% else %}{% generation %} {{ m.content }}<end>{% endgeneration %}{% endif %}{% endfor %}"
)


def conversation(function):
    question = {"role": "user", "content": f"What does {function['name']} do?"}
    return {"messages": [question, {"role": "assistant", "content": function["summary"]}]}


def loss_one_by_one(model, chats):
    total = targets = 0
    for row in chats:
        ids, labels = (torch.tensor([row[name]], device=model.device) for name in ("input_ids", "labels"))
        count = int((labels != -100).sum())
        total, targets = total + model(ids, labels=labels).loss.item() * count, targets + count
    return total / targets


def main(run):
    args = transformers.TrainingArguments(
        run, max_steps=40, learning_rate=1e-2, save_steps=20, disable_tqdm=True, use_cpu=not torch.cuda.is_available()
    )
    args.per_device_train_batch_size = args.per_device_eval_batch_size = BATCH // args.world_size

    rows = [conversation(function) for package in corpus.PACKAGES for function in corpus.functions(package)]
    chats = plait.from_rows(rows).chat("bytes", template=TEMPLATE, max_length=128)
    options = {"format": "torch", "collate": plait.Pad(0)}
    train = plait.Loader(chats.skip(HELD_OUT).shuffle(), BATCH, last="drop", **options)
    held_out = plait.Loader(chats.take(HELD_OUT), BATCH, last="pad", **options)

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=260, **sizes))
    trainer = plait.torch.Trainer(
        model,
        args,
        train_dataset=train,
        eval_dataset=held_out,
        preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1),
        compute_metrics=lambda output: {"chats": len(output.predictions)},
    )
    before = loss_one_by_one(model, chats.take(HELD_OUT))
    trainer.train(get_last_checkpoint(run))
    after = trainer.evaluate()

    result = {
        "loss before": before,
        "loss after": after["eval_loss"],
        "loss after, one chat at a time": loss_one_by_one(model, chats.take(HELD_OUT)),
        "chats evaluated": after["eval_chats"],
    }
    if trainer.is_world_process_zero():
        print(*(f"{name}: {value:g}" for name, value in result.items()), sep="\n")
    return result


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
