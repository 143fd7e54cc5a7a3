"""LoRA teaches SmolVLM to read handwritten digits. Run it with python or torchrun.

The pictures are scikit-learn's copy of the UCI optical digits (Alpaydin and Kaynak 1998).
"""

import datasets
import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

import dstrain

QUESTION = "Which digit is this? Answer with the digit alone."


def rows(count: int) -> datasets.Dataset:
    digits = load_digits()
    pictures = [Image.fromarray(np.uint8(255 - 15 * one)) for one in digits.images[:count]]
    answers = list(map(str, digits.target[:count]))
    return datasets.Dataset.from_dict(
        {"image": pictures, "prompt": [QUESTION] * count, "completion": answers}
    )


if __name__ == "__main__":
    split = rows(200).train_test_split(40, seed=0)
    dstrain.train(
        model_name_or_path="HuggingFaceTB/SmolVLM-256M-Instruct",
        dataset=split["train"],
        eval_dataset=split["test"],
        image_max_pixels=512 * 512,  # One tile is plenty, where the default would make 17.
        use_peft=True,
        global_batch_size=8,
        learning_rate=3e-4,
        eval_on_start=True,
        eval_metrics="last_number",
        max_new_tokens=4,
        output_dir="runs/digits-vlm",
    )
