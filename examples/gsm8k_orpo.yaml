# ORPO, which fine-tunes on the chosen answers and needs no reference model.
# The pairs are right and wrong solutions of GSM8K (Cobbe et al. 2021), derived by a script from the
# data of openai/grade-school-math. They are not human preferences.
#   dstrain train examples/gsm8k_orpo.yaml --dataset preferences.jsonl --nproc 2
task: orpo
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: gsm8k/preferences.jsonl
validation_split: 0.2

global_batch_size: 8
max_steps: 16
learning_rate: 2.0e-5

output_dir: runs/gsm8k-orpo
