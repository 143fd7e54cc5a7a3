"""GRPO teaches a small model to answer sums within 14 tokens. Run it with python or torchrun."""

import datasets

import dstrain

rows = [
    {"prompt": [{"role": "user", "content": f"What is {a} + {b}?"}], "answer": a + b}
    for a in range(10, 50)
    for b in range(10, 50)
]
split = datasets.Dataset.from_list(rows).train_test_split(100, seed=0)

dstrain.train(
    model_name_or_path="HuggingFaceTB/SmolLM2-135M-Instruct",
    dataset=split["train"],
    eval_dataset=split["test"],
    reward_funcs="last_number",
    max_completion_length=14,
    temperature=0.7,
    global_batch_size=8,
    max_steps=20,
    learning_rate=1e-5,
    eval_on_start=True,
    eval_steps=10,
)
