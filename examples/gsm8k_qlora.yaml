# QLoRA for grade-school maths (GSM8K, Cobbe et al. 2021): a LoRA adapter on a 4-bit base.
#   dstrain train examples/gsm8k_qlora.yaml
model_name_or_path: HuggingFaceTB/SmolLM2-360M
use_peft: true
load_in_4bit: true
dataset: openai/gsm8k
dataset_config: main
prompt_column: question
completion_column: answer

global_batch_size: 4
max_steps: 40
learning_rate: 5.0e-4
optim: adamw_8bit

output_dir: runs/gsm8k-qlora
