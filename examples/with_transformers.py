"""The Hugging Face Trainer on a CSV file with the columns "text" and "label".

python examples/with_transformers.py reviews.csv
"""

from argparse import ArgumentParser

from datasets import Dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer, TrainingArguments, set_seed

import socrates_fast as sf
from socrates_fast.integrations.huggingface import SocratesTrainer


def main(arguments=None):
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("csv")
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased")
    parser.add_argument("--out", default="runs/transformers")
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--resume", action="store_true")
    options = parser.parse_args(arguments)

    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    rows = Dataset.from_csv(options.csv, keep_default_na=False).class_encode_column("label")
    rows = rows.map(lambda batch: tokenizer(batch["text"], truncation=True), batched=True)
    train_set, val_set = rows.train_test_split(0.2, seed=0).values()
    names = [*rows.features["label"].names, "idk"]
    print("classes:", names)  # Labels are taken as spelt, so a stray capital or space shows up here.

    trainer = SocratesTrainer(
        AutoModelForSequenceClassification.from_pretrained(options.model, id2label=dict(enumerate(names))),
        TrainingArguments(
            options.out, learning_rate=options.lr, gradient_accumulation_steps=2, save_strategy="epoch"
        ),
        criterion=sf.SocratesLoss(len(train_set)),
        train_dataset=train_set.add_column("index", range(len(train_set))),
        processing_class=tokenizer,
    )
    trainer.train(resume_from_checkpoint=options.resume)

    logits, labels, _ = trainer.predict(val_set)
    report = sf.evaluate(logits, labels, idk=True)
    print(report)
    return report


if __name__ == "__main__":
    main()
