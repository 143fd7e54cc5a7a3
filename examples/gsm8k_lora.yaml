# A LoRA adapter for grade-school maths (GSM8K, Cobbe et al. 2021).
#   dstrain train examples/gsm8k_lora.yaml --nproc 2
model_name_or_path: HuggingFaceTB/SmolLM2-135M
use_peft: true
dataset: openai/gsm8k
eval_dataset: openai/gsm8k
dataset_config: main
prompt_column: question
completion_column: answer

global_batch_size: 8
max_steps: 12
learning_rate: 1.0e-3

ds_config: zero2
eval_on_start: true
output_dir: runs/gsm8k-lora
