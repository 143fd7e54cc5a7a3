"""RunConfig declares every option once. The flags and docs/options.md are generated from it."""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from dstrain.config import values as v
from dstrain.config.optimizer_kinds import optimizer_named
from dstrain.config.schedule_kinds import schedule_named
from dstrain.config.spellings import describe_invalid, usual_spelling
from dstrain.config.traits import Trait as T
from dstrain.core import limits
from dstrain.core.errors import UserError

# Each has a module of its name in models/tasks/, and the first is the default.
TASK_NAMES = ["causal_lm", "dpo", "classification", "seq2seq"]
TASK_NAMES += ["kto", "orpo", "simpo", "reward", "distillation", "grpo"]
Precision = Literal["fp32", "bf16", "fp16"]
PreferenceLoss = Annotated[
    Literal["sigmoid", "ipo", "hinge", "sft", "dapo", "grpo", "dr_grpo"], v.FoldCase
]
Scorers = Annotated[tuple[str | Callable[..., Any], ...], v.Commas]
Tracker = Annotated[Literal["none", "wandb", "tensorboard", "mlflow", "trackio"], v.FoldCase]
TokenRole = Literal["bos_token", "eos_token", "pad_token", "unk_token"]
TrainOn = Literal["assistant", "each_turn", "last_turn", "completion", "all"]
ProblemType = Annotated[Literal["single_label_classification", "regression"], v.FoldCase]


def _task_named(name: str) -> str:
    if name not in TASK_NAMES:
        raise ValueError(f"should be {', '.join(map(repr, TASK_NAMES[:-1]))} or {TASK_NAMES[-1]!r}")
    return name


def _not_one(size: float) -> float:
    if size == 1:
        raise ValueError("should be a share below 1, or a number of examples from 2")
    return size


def _group(title: str, shared: T) -> Any:
    def option(default: Any, description: str, own: int = 0) -> Any:
        traits = own | (shared & ~T.DECIDES if own & T.DECIDES else shared)
        extra: dict[str, Any] = {"group": title, "traits": traits}
        return Field(default, description=description, json_schema_extra=extra)

    return option


_model = _group("Model", T.RESULT | T.FINETUNE)
_lora = _group("LoRA", T.RESULT | T.FINETUNE)
_quantisation = _group("Quantisation", T.RESULT | T.FINETUNE | T.INFERENCE | T.FIXED | T.EXPORTED)
_images = _group("Images", T.RESULT | T.FINETUNE | T.FIXED)
_sft = _group("Supervised fine-tuning", T.RESULT | T.FINETUNE)
_preferences = _group("Preferences", T.RESULT | T.EVAL | T.FINETUNE)
_distillation = _group("Distillation", T.RESULT | T.EVAL | T.FINETUNE)
_grpo = _group("GRPO", T.RESULT | T.FINETUNE)
_classification = _group("Classification", T.RESULT | T.FINETUNE | T.FIXED)
_generation = _group("Generation", T.OUTPUT | T.NO_DRY_RUN | T.FINETUNE)
_decoding = _group("Generation", T.OUTPUT | T.NO_DRY_RUN | T.FINETUNE | T.PREDICT | T.CHAT)
_data = _group("Data", T.RESULT | T.FINETUNE)
_examples = _group("Examples", T.RESULT | T.SCORING | T.FINETUNE)
_batch = _group("Batch", T.LAYOUT)
_length = _group("Length", T.RESULT)
_optimizer = _group("Optimizer", T.RESULT)
_layout = _group("Layout", T.LAYOUT)
_parallelism = _group("Parallelism", T.LAYOUT | T.FINETUNE)
_speed = _group("Speed", T.LAYOUT)
_output = _group("Output", T.OUTPUT)
_tracking = _group("Tracking", T.OUTPUT | T.NO_DRY_RUN)
_hub = _group("Hub", T.OUTPUT | T.NO_DRY_RUN)
_trainer = _group("Python API", T.LAYOUT)
_diagnostics = _group("Diagnostics", T.OUTPUT)
_checkpoints = _group("Checkpoints", T.OUTPUT)


class RunConfig(BaseModel):
    """The options of a run: immutable, validated, and named as the flags of `dstrain train` are.

    Most names are those of transformers' TrainingArguments and TRL; `dstrain train --help` lists
    them all. A value may be a string as on the command line ("15m", "6GiB", "q_proj,v_proj"), and
    None counts as not given. An unknown name or an invalid value raises UserError. Options are
    checked against each other and against the DeepSpeed config when the run starts.

    Example:
        >>> config = dstrain.RunConfig(
        ...     model_name_or_path="HuggingFaceTB/SmolLM2-135M-Instruct", dataset="rows.jsonl"
        ... )
        >>> dstrain.train(config.with_options({"ds_config": "zero3", "global_batch_size": 64}))
    """

    model_config = ConfigDict(frozen=True, extra="forbid", protected_namespaces=())

    model_name_or_path: v.Location | None = _model(
        None, "A model or LoRA adapter: a hub name or a folder.", T.INFERENCE | T.PATH | T.FIXED
    )
    model_revision: str | None = _model(
        None, "A branch, tag or commit on the hub.", T.INFERENCE | T.PATH | T.EXPORTED
    )
    task: Annotated[str, v.FoldCase, AfterValidator(_task_named)] | None = _model(
        None, "What is learnt. Default: what the model and rows suggest.", T.SCORING | T.FIXED
    )
    from_scratch: bool = _model(False, "Pre-train: start from seeded random weights.", T.FIXED)
    tokenizer_name_or_path: v.Location | None = _model(
        None, "Default: the model's.", T.INFERENCE | T.PATH | T.EXPORTED
    )
    disable_dropout: bool | None = _model(None, "Turn off dropout. Default: in post-training.")
    router_aux_loss_coef: v.Amount | None = _model(
        None, "The weight of the MoE router auxiliary loss. Default: the model's."
    )
    rope_scaling: v.Keywords = _model(
        {},
        "RoPE parameters for a longer context, such as rope_type=yarn,factor=4.",
        T.INFERENCE | T.EXPORTED,
    )
    freeze: v.Words = _model(
        (), "Patterns of parameters to leave untrained, such as *embed*.", T.FIXED | T.TRAINER
    )
    load_weights_from: v.Location | None = _model(
        None, "A checkpoint to take the weights from, with a fresh optimizer at step 0.", T.TRAINER
    )
    trust_remote_code: bool = _model(False, "Run a model's custom code.", T.LAYOUT | T.INFERENCE)

    use_peft: bool = _lora(False, "Train a LoRA adapter, and freeze the base model.", T.FIXED)
    lora_r: Annotated[v.Count, Field(le=limits.LORA_RANK)] = _lora(
        16, "The adapter's rank.", T.FIXED
    )
    lora_alpha: v.Count = _lora(32, "Its output is scaled by this over the rank.", T.FIXED)
    lora_dropout: v.Beta = _lora(0.0, "Dropout on its input.")
    lora_target_modules: v.Words = _lora(
        (), "Such as q_proj,v_proj, or peft-default. Default: all linear but the head.", T.FIXED
    )
    lora_target_parameters: v.Words = _lora(
        (), "Fused MoE weights, such as experts.gate_up_proj,experts.down_proj.", T.FIXED
    )
    lora_modules_to_save: v.Words = _lora((), "Modules to train in full, such as lm_head.", T.FIXED)
    use_rslora: bool = _lora(False, "rsLoRA: scale by alpha / sqrt(rank).", T.FIXED)
    use_dora: bool = _lora(False, "DoRA: learn magnitude and direction separately.", T.FIXED)

    load_in_4bit: bool = _quantisation(False, "QLoRA: quantise the frozen base model to 4 bits.")
    load_in_8bit: bool = _quantisation(False, "Quantise it to 8 bits instead.")
    bnb_4bit_quant_type: Annotated[Literal["nf4", "fp4"], v.FoldCase] = _quantisation(
        "nf4", "The 4-bit data type."
    )
    use_bnb_nested_quant: bool = _quantisation(
        True, "Double quantisation: quantise the 4-bit scales too, saving 0.4 bits a weight."
    )

    freeze_vision_tower: bool = _images(True, "Do not train the vision encoder.")
    freeze_projector: bool = _images(False, "Do not train the layers between it and the text.")
    image_max_pixels: v.Count | None = _images(
        None, "The processor scales larger images down. Default: its own.", T.INFERENCE | T.EXPORTED
    )

    neftune_noise_alpha: v.Amount = _sft(0.0, "NEFTune's noise on the embeddings, such as 5.")
    label_smoothing_factor: v.Beta = _sft(
        0.0, "The share of each target that is spread over the vocabulary, in training."
    )

    beta: v.Amount = _preferences(
        0.1, "Scales the rewards. Distillation: 0.5, from forward (0) to reverse KL (1). GRPO: 0."
    )
    loss_type: Annotated[tuple[PreferenceLoss, ...], Field(min_length=1), v.Commas] = _preferences(
        ("sigmoid",),
        "DPO's loss, or several to add up. GRPO takes dapo (its default), grpo or dr_grpo.",
    )
    loss_weights: Annotated[tuple[v.Amount, ...], v.Commas] = _preferences(
        (), "A weight for each loss. Default: 1."
    )
    label_smoothing: Annotated[v.Amount, Field(lt=0.5)] = _preferences(
        0.0, "The share of preferences taken to be wrong, for the sigmoid loss."
    )
    ref_model: v.Location | None = _preferences(
        None, "Default: the starting weights; for eval, the reference of training.", T.FIXED
    )

    desirable_weight: v.Amount = _preferences(1.0, "KTO's weight for the loss of a good reply.")
    undesirable_weight: v.Amount = _preferences(1.0, "KTO's weight for that of a bad one.")
    simpo_gamma: v.Amount = _preferences(0.5, "SimPO's target margin between the two rewards.")
    cpo_alpha: v.Amount = _preferences(0.0, "SimPO adds this much of the chosen answer's loss.")
    center_rewards_coefficient: v.Amount = _preferences(
        0.0, "The weight of a penalty that keeps a reward model's scores around 0, such as 0.01."
    )

    teacher_model_name_or_path: v.Location | None = _distillation(
        None, "The model to distil, which must have the same tokenizer.", T.FIXED
    )
    teacher_load_in_4bit: bool = _distillation(False, "Quantise the teacher to NF4.", T.FIXED)
    kd_temperature: v.Positive = _distillation(1.0, "Divide both models' logits by this.")
    kd_ce_alpha: v.Fraction = _distillation(
        0.0, "The share of the loss that is the usual cross-entropy; the rest is the divergence."
    )

    reward_funcs: Scorers = _grpo(
        (), "exact_match, last_number, file.py:function, or a reward model.", T.EVAL
    )
    reward_weights: Annotated[tuple[v.Amount, ...], v.Commas] = _grpo(
        (), "A weight for each reward. Default: 1.", T.EVAL
    )
    reward_timeout: v.Seconds = _grpo(
        600.0, "The run ends if a call of a reward or a metric takes this long.", T.OUTPUT | T.EVAL
    )
    num_generations: Annotated[v.Count, Field(ge=2, le=limits.GENERATIONS)] = _grpo(
        8, "Completions for each prompt. The global batch counts prompts."
    )
    max_completion_length: v.Length = _grpo(512, "Most tokens in a completion.", T.EVAL)
    num_iterations: v.Count = _grpo(1, "Steps to take on each rollout.", T.FIXED)
    epsilon: v.Fraction = _grpo(0.2, "How far the importance ratio may move before it is clipped.")
    epsilon_high: v.Amount | None = _grpo(None, "The same, upwards. Default: --epsilon.")
    importance_sampling_level: Annotated[Literal["token", "sequence"], v.FoldCase] = _grpo(
        "token", "An importance ratio for each token, or one for a completion, as in GSPO."
    )
    scale_rewards: Annotated[Literal["group", "batch", "none"], v.FoldCase] = _grpo(
        "group", "Whose standard deviation an advantage is divided by."
    )
    mask_truncated_completions: bool = _grpo(
        False, "Do not train on a completion that was cut off."
    )

    class_names: v.Words = _classification(
        (), "The classes in order. Default: the model's if they fit, else the labels, sorted."
    )
    problem_type: ProblemType | None = _classification(
        None, "Default: regression if the labels are numbers, not all integers."
    )

    max_new_tokens: v.Length | None = _decoding(
        None, "Most tokens to generate. Default: 256, or half the model's limit if that is less."
    )
    do_sample: bool | None = _decoding(
        None, "Sample instead of greedy decoding. Default: if one of the next three is given."
    )
    temperature: v.Amount | None = _decoding(None, "Divide the logits by this; 0 is greedy.")
    top_p: Annotated[v.Positive, Field(le=1)] | None = _decoding(
        None, "Nucleus sampling: keep the top tokens up to this total probability."
    )
    top_k: v.Natural | None = _decoding(
        None, "Sample from this many of the likeliest tokens, or list this many classes; 0 is all."
    )
    eval_samples: v.Natural = _generation(0, "Generate for this many rows at each evaluation.")
    eval_metrics: Scorers = _generation(
        (), "Score generated text at each evaluation: exact_match, last_number or file.py:function."
    )

    dataset: v.Sources = _data(
        None, "Training files, folders, globs or hub names, with commas between.", T.PATH | T.STREAM
    )
    dataset_weights: Annotated[tuple[v.Positive, ...], v.Commas] = _data(
        (), "Each source's share of the examples, such as 3,1. Default: its size.", T.STREAM
    )
    max_samples: v.Count | None = _data(
        None, "Use only this many first rows of each train and eval source.", T.SCORING | T.STREAM
    )
    ignore_columns: v.Words = _data(
        (), "Columns to leave out of every row, such as label,images.", T.SCORING | T.STREAM
    )
    eval_dataset: v.Sources = _data(
        None, "The evaluation rows; several sets as name=path,name=path.", T.OUTPUT
    )
    validation_split: Annotated[v.CountOrShare, AfterValidator(_not_one)] | None = _data(
        None, "Hold this share or number of the training examples out, and evaluate on them."
    )
    dataset_config: str | None = _data(
        None, "The configuration of a hub data set, or of a downloaded copy.", T.SCORING | T.PATH
    )
    dataset_train_split: str = _data(
        "train", "The training split, or slices like train[:1%] or train+test.", T.PREDICT | T.PATH
    )
    dataset_test_split: str = _data(
        "test", "The split to evaluate on, or slices of it.", T.OUTPUT | T.SCORING
    )
    streaming: bool = _data(False, "Read and tokenise on the fly, with no disk cache.", T.FIXED)
    shuffle: bool = _data(True, "Reshuffle every epoch, from the seed.", T.STREAM | T.TRAINER)
    shuffle_window: v.Count = _data(10_000, "A stream's shuffle buffer, in rows.", T.STREAM)
    skip_bad_rows: bool = _data(False, "Skip and count bad rows; do not stop.", T.OUTPUT | T.EVAL)
    dataset_num_proc: Annotated[v.Count, Field(le=limits.PROCESSES)] | None = _data(
        None, "Processes that tokenise. Default: one for each core, up to 16.", T.LAYOUT | T.SCORING
    )

    text_column: str | None = _examples(None, "The column of plain text.")
    messages_column: str | None = _examples(None, "The column of conversations.")
    prompt_column: str | None = _examples(None, "The column of prompts: strings or messages.")
    completion_column: str | None = _examples(None, "The column of completions.")
    chosen_column: str | None = _examples(None, "The column of preferred answers.")
    rejected_column: str | None = _examples(None, "The column of the other answers.")
    text_pair_column: str | None = _examples(None, "The column of a classifier's second text.")
    label_column: str | None = _examples(None, "The column of a classifier's or KTO's labels.")
    wrap_in_chat_template: bool = _examples(
        False, "Train a prompt and a completion that are strings as a user and an assistant turn."
    )
    alpaca_prompt: bool = _examples(
        False, "Write rows of instructions in Alpaca's prompt, not in the chat template."
    )
    system_prompt: str | None = _examples(None, "For conversations that have none.", T.CHAT)
    chat_template_kwargs: v.Keywords = _examples(
        {}, "The template's variables, such as enable_thinking=false. A row's own win.", T.CHAT
    )
    train_on: Annotated[TrainOn, v.FoldCase] = _examples(
        "assistant",
        "The assistant's turns or the completion; each turn after the very prompt that it is "
        "served with; the last turn only; the completion, but all of a row of messages, as TRL "
        "does; or prompts too.",
    )
    train_after_eos: bool = _examples(
        False, "Also train what the template writes after a reply's stop token, as TRL does."
    )
    chat_template_path: v.Location | None = _examples(
        None,
        "A Jinja file, a model to take it from, chatml or llama3.",
        T.CHAT | T.PATH | T.EXPORTED,
    )
    added_tokens: v.Words = _examples(
        (), "Tokens to add to the vocabulary, such as <think>,</think>.", T.FIXED | T.EXPORTED
    )
    special_tokens: Annotated[dict[TokenRole, Annotated[str, Field(min_length=1)]], v.Pairs] = (
        _examples({}, "Such as eos_token=<|im_end|>. A new token is added.", T.FIXED | T.EXPORTED)
    )
    max_length: Annotated[v.Length, Field(ge=2)] | None = _examples(
        None, "Most tokens in an example. Default: the model's limit, at most 4096."
    )
    truncation_mode: Annotated[Literal["keep_start", "keep_end", "drop"], v.FoldCase] = _examples(
        "keep_start", "What becomes of a longer row."
    )
    split_long_text: bool = _examples(True, "Cut longer plain text into blocks instead.")
    max_prompt_length: v.Length | None = _examples(
        None, "Keep only this many last tokens of a preference pair's prompt."
    )
    packing: bool = _examples(True, "Pack examples end to end instead of padding.", T.LAYOUT)

    global_batch_size: v.BatchSize | None = _batch(
        None, "Effective batch size in examples. Default: next two x ranks, or 32.", T.RESULT
    )
    tokens_per_step: v.Count | None = _batch(
        None, "Set the global batch to this over the examples' mean length.", T.RESULT | T.FINETUNE
    )
    tokens_per_rank: bool = _batch(
        False,
        "Multiply --tokens_per_step by the ranks that the run starts on.",
        T.RESULT | T.FINETUNE,
    )
    per_device_train_batch_size: v.BatchSize | None = _batch(
        None, "The micro-batch size, in longest examples; lower it on OOM. Default: what fits."
    )
    gradient_accumulation_steps: v.BatchSize | None = _batch(
        None, "Most micro-batches a rank runs in a step. Default: as many as needed."
    )
    per_device_eval_batch_size: v.BatchSize | None = _batch(
        None, "The micro-batch size in evaluation. Default: as in training.", T.SCORING
    )

    num_train_epochs: Annotated[v.Positive, Field(le=limits.COUNT)] = _length(
        1.0, "Passes over the data."
    )
    max_steps: v.Count | None = _length(None, "Steps to take, instead of a number of epochs.")

    optim: Annotated[str, AfterValidator(optimizer_named)] = _optimizer(
        "adamw", "The optimizer, such as adamw, adamw_8bit, sgd, lion or muon.", T.FIXED
    )
    optim_args: v.Keywords = _optimizer({}, "Its further arguments, such as momentum=0.9.", T.FIXED)
    learning_rate: v.Amount = _optimizer(
        2e-5, "The peak learning rate; 1e-6 for preferences, and 1e-4 for a reward model."
    )
    weight_decay: v.Amount = _optimizer(0.0, "Never applied to biases and norms.")
    adam_beta1: v.Beta | None = _optimizer(None, "Default: 0.9.")
    adam_beta2: v.Beta | None = _optimizer(None, "Default: 0.999; 0.99 for Lion.")
    adam_epsilon: v.Amount | None = _optimizer(None, "Default: the optimizer's; 1e-8 for Adam.")
    max_grad_norm: v.Amount = _optimizer(1.0, "The norm for gradient clipping; 0 turns it off.")
    max_grad_value: v.Positive | None = _optimizer(None, "Then clip each element to this size.")
    lr_scheduler_type: Annotated[str, AfterValidator(schedule_named)] = _optimizer(
        "linear", "The schedule, such as linear, cosine or constant_with_warmup."
    )
    lr_scheduler_kwargs: v.Keywords = _optimizer({}, "Its further arguments, such as min_lr=1e-6.")
    warmup_steps: v.Natural = _optimizer(0, "Steps of learning-rate warm-up.")
    warmup_ratio: v.Fraction = _optimizer(0.0, "Warm-up as a share of all steps.")
    seed: v.Seed = _optimizer(
        42, "Seeds data order, dropout, new weights and sampling.", T.PREDICT | T.CHAT | T.STREAM
    )

    random_seed: bool = _optimizer(
        False, "Draw a seed for all ranks; a rerun in the same output_dir keeps it.", T.OUTPUT
    )
    lr_reference_batch_size: v.Count | None = _optimizer(
        None, "Scale the learning rate by the global batch over this."
    )
    lr_scaling: Annotated[Literal["linear", "sqrt"], v.FoldCase] = _optimizer(
        "linear", "How it is scaled."
    )
    ema_decay: Annotated[v.Positive, Field(lt=1)] | None = _optimizer(
        None, "Keep an EMA (moving average) of the weights to evaluate and export.", T.FIXED
    )

    ds_config: v.Location | dict[str, Any] | None = _layout(
        None, "A DeepSpeed config: a path, a name such as zero3, inline JSON, or auto.", T.SCORING
    )
    backend: Annotated[Literal["auto", "deepspeed", "ddp"], v.FoldCase] = _layout(
        "auto", "auto is DeepSpeed if there is a ds_config and DeepSpeed is installed.", T.SCORING
    )
    precision: Annotated[Literal["auto", Precision], v.FoldCase] = _layout(
        "auto", "Mixed precision. auto: bf16 if native, else fp16 (GPU) or fp32 (CPU).", T.INFERENCE
    )
    memory_limit: v.Bytes | None = _layout(
        None, "Memory per rank, such as 6GiB; lower it on OOM. Default: the device's."
    )
    ignore_memory_estimate: bool = _layout(False, "Start even if the estimate predicts an OOM.")
    gradient_checkpointing: Annotated[bool | Literal["auto"], v.FoldCase] = _layout(
        False, "Activation checkpointing; auto uses it in the fewest layers that avoid an OOM."
    )
    gradient_checkpointing_layers: v.Count | None = _layout(
        None, "Use it in only this many layers."
    )
    activation_offloading: bool = _layout(
        False, "Keep the inputs of checkpointed layers in host memory.", T.FINETUNE
    )
    torch_optimizer: bool = _layout(False, "Use torch's optimizer, not a DeepSpeed kernel.")
    deterministic: bool = _layout(
        False, "Use only deterministic kernels, for exact reruns on GPUs.", T.SCORING
    )

    ddp_backend: Annotated[Literal["gloo", "nccl"], v.FoldCase] | None = _layout(
        None, "The process group's backend. Default: nccl on GPUs, else gloo.", T.SCORING
    )
    ddp_init_method: str | None = _layout(
        None, "The rendezvous, such as file:///shared/x. Default: the launcher's.", T.SCORING
    )
    ddp_timeout: v.Seconds = _layout(
        1800.0, "The watchdog ends the job if a rank hangs this long, such as 10m.", T.SCORING
    )
    torch_empty_cache_steps: v.Count | None = _layout(
        None, "Free cached memory every this many steps."
    )

    sequence_parallel_size: v.Count | None = _parallelism(
        None, "Split each micro-batch's tokens over this many ranks. Default: 1, or auto's.", T.EVAL
    )
    tensor_parallel_size: v.Count | None = _parallelism(
        None, "Split each layer's heads and MLP over this many ranks. Default: 1, or auto's."
    )
    expert_parallel_size: v.Count | None = _parallelism(
        None, "Spread each layer's experts over this many ranks. Default: 1, or auto's."
    )

    fused_kernels: bool = _speed(
        True, "Fuse the norms, rotary embedding, activation and LoRA.", T.EVAL | T.FINETUNE
    )
    torch_compile: bool | None = _speed(
        None, "Compile those kernels. Default: on a GPU that has Triton but not Liger.", T.FINETUNE
    )
    tf32: bool = _speed(False, "Use TF32 for fp32 matmuls, on Ampere or later.", T.SCORING)

    dataloader_num_workers: Annotated[v.Natural, Field(le=limits.PROCESSES)] = _trainer(
        0, "Processes on each rank that load examples. Unless it is given, a GPU gets one if safe."
    )
    sync_batchnorm: bool = _trainer(False, "Take batch statistics over all ranks.", T.RESULT)
    ddp_find_unused_parameters: bool = _trainer(
        False, "Give a weight that a batch leaves unused a gradient of zero.", T.RESULT
    )

    output_dir: v.Location | None = _output(None, "Default: runs/<model>-<hash of result options>.")
    logging_steps: v.CountOrShare = _output(1, "Log every this many steps, or share of the run.")
    eval_steps: v.CountOrShare | None = _output(
        None, "Evaluate as often as this, and at the last step."
    )
    eval_strategy: Annotated[Literal["steps", "epoch"], v.FoldCase] | None = _output(
        None, "epoch evaluates at the end of every epoch."
    )
    eval_on_start: bool = _output(False, "Evaluate before the first step too.")
    max_eval_batches: v.Count | None = _output(
        None, "Evaluate on only the first this many global batches."
    )
    run_name: str | None = _output(
        None, "The run's name in the console, trackers and reports. Default: that of output_dir."
    )

    report_to: Annotated[tuple[Tracker, ...], v.Commas] = _tracking(
        (), "Where else to log: wandb, tensorboard, mlflow, trackio, or none."
    )
    wandb_project: str | None = _tracking(None, "Default: WANDB_PROJECT, else dstrain.")
    wandb_entity: str | None = _tracking(None, "The team or user. Default: WANDB_ENTITY.")
    wandb_tags: v.Words = _tracking((), "Labels for the run. Default: WANDB_TAGS.")
    mlflow_tracking_uri: str | None = _tracking(
        None, "Default: MLFLOW_TRACKING_URI, else MLflow's."
    )
    mlflow_experiment_name: str | None = _tracking(
        None, "Default: MLFLOW_EXPERIMENT_NAME, else dstrain."
    )
    trackio_project: str | None = _tracking(None, "Default: dstrain.")

    push_to_hub: bool = _hub(False, "Upload the final model to the Hugging Face hub.")
    hub_model_id: str | None = _hub(None, "Its name there. Default: that of output_dir.")
    hub_private_repo: bool = _hub(False, "Create it as a private repository.")

    fast_dev_run: bool = _diagnostics(
        False, "Try one step, one evaluation batch and a save; keep nothing.", T.NO_DRY_RUN
    )
    model_summary: bool = _diagnostics(False, "Print the parameters of each child module.")
    histogram_steps: v.Count | None = _diagnostics(
        None, "Write histograms of weights and gradients every this many steps.", T.NO_DRY_RUN
    )
    phase_timers: bool = _diagnostics(False, "Log the seconds spent on each part of a step.")

    save_steps: v.CountOrShare | None = _checkpoints(
        None, "Save every this many steps, or share of the run, and at the last step."
    )
    save_strategy: Annotated[Literal["steps", "epoch", "no"], v.FoldCase] | None = _checkpoints(
        None, "epoch saves at the end of every epoch; no saves only when the run ends."
    )
    save_interval: v.Seconds | None = _checkpoints(
        None, "Save this often, such as 30m. Default: 15m, if neither option above is given."
    )
    save_total_limit: v.Count = _checkpoints(2, "Checkpoints to keep, besides the best.")
    max_time: v.Seconds | None = _checkpoints(
        None, "Save and exit after this long, such as 3h50m.", T.NO_DRY_RUN
    )
    resume_from_checkpoint: v.Location | None = _checkpoints(
        None,
        "A checkpoint, which may be a Hugging Face Trainer's. Default: the newest in output_dir.",
        T.NO_DRY_RUN,
    )
    allow_changed: v.Words = _checkpoints(
        (), "Result options that may differ from the checkpoint.", T.NO_DRY_RUN
    )
    metric_for_best_model: str | None = _checkpoints(
        None, "Keep the checkpoint that is best by this metric. Default: eval_loss, if needed."
    )
    greater_is_better: bool | None = _checkpoints(None, "Default: false for a loss, else true.")
    load_best_model_at_end: bool = _checkpoints(False, "Export the best checkpoint, not the last.")
    early_stopping_patience: v.Count | None = _checkpoints(
        None, "Stop after this many evaluations without a new best."
    )

    def __init__(self, /, **options: Any) -> None:
        try:
            super().__init__(**usual_spelling(options))
        except ValidationError as error:
            problems = describe_invalid(error, type(self).model_fields)
            raise UserError.listing(
                "invalid options", problems, "See `dstrain train --help`."
            ) from None

    def is_given(self, name: str) -> bool:
        """Return whether the option was set, even if to its default."""
        return name in self.model_fields_set

    def is_changed(self, name: str) -> bool:
        """Return whether the option differs from its default."""
        return bool(getattr(self, name) != type(self).model_fields[name].default)

    def with_options(self, options: Mapping[str, Any]) -> Self:
        """Return a copy with these options set on top of the ones already given."""
        return type(self)(**given_options(self) | usual_spelling(options))

    def as_json(self) -> dict[str, Any]:
        """Return every option as JSON data, with a function or a `datasets` object as a name."""
        options = json.dumps(dict(self), default=_name_of)
        return dict(json.loads(options))


def _name_of(value: Any) -> str:
    if name := getattr(value, "__qualname__", None):
        return f"{value.__module__}:{name}"
    return type(value).__name__


def given_options(options: RunConfig, names: Iterable[str] | None = None) -> dict[str, Any]:
    """Return the options that were set, even if to their defaults; of `names`, if that is given."""
    kept = options.model_fields_set if names is None else options.model_fields_set & set(names)
    return {name: getattr(options, name) for name in kept}


def declared(option: str, attribute: Literal["group", "traits"]) -> Any:
    extra = RunConfig.model_fields[option].json_schema_extra
    assert isinstance(extra, dict)
    return extra[attribute]


def options_with(trait: T) -> list[str]:
    return [name for name in RunConfig.model_fields if trait in declared(name, "traits")]


def options_in(*titles: str) -> list[str]:
    return [name for name in RunConfig.model_fields if declared(name, "group") in titles]
