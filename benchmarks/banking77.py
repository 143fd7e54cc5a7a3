"""The Hugging Face Trainer on the settings of examples/banking77.yaml, to compare accuracy.

python -m benchmarks.banking77 path/to/banking77
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import datasets
import transformers
import yaml

RUN_FILE = Path(__file__).parents[1] / "examples/banking77.yaml"


def accuracy(outputs: Any) -> dict[str, float]:
    return {"accuracy": (outputs.predictions.argmax(1) == outputs.label_ids).mean()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds train.csv and test.csv")
    folder, run = parser.parse_args().folder, yaml.safe_load(RUN_FILE.read_text())

    files = {split: str(folder / f"{split}.csv") for split in ("train", "test")}
    rows = datasets.load_dataset("csv", data_files=files)
    classes = sorted(set(rows["train"]["category"]))
    tokenizer = transformers.AutoTokenizer.from_pretrained(run["model_name_or_path"])
    rows = rows.map(
        lambda row: {
            **tokenizer(row["text"], truncation=True, max_length=run["max_length"]),
            "label": classes.index(row["category"]),
        }
    )
    transformers.set_seed(42)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        run["model_name_or_path"], num_labels=len(classes)
    )
    with tempfile.TemporaryDirectory() as output:
        arguments = transformers.TrainingArguments(
            output,
            per_device_train_batch_size=run["global_batch_size"],
            num_train_epochs=run["num_train_epochs"],
            learning_rate=run["learning_rate"],
            warmup_steps=run["warmup_ratio"],
            save_strategy="no",
        )
        trainer = transformers.Trainer(
            model,
            arguments,
            train_dataset=rows["train"],
            processing_class=tokenizer,
            compute_metrics=accuracy,
        )
        trainer.train()
        print(f"accuracy {trainer.evaluate(rows['test'])['eval_accuracy']:.4f}")


if __name__ == "__main__":
    main()
