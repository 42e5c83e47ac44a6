"""The options of the papers' own programs, each with what to use in its place.

Such an option is refused and never translated, because its meaning or its unit often differs from ours. An option that
has kept its name is listed only for the sake of its short form, or because it means something else here.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Program:
    """An original program, and the script that does its work here."""

    title: str
    """How a message calls the program."""

    script: str
    """The name of our script."""

    telltale_settings: tuple[str, ...]
    """Settings that only this script has together. A user's copy of the script is known by them too."""

    advice: Mapping[str, str]
    """For each option, written with underscores, the sentences that say what to do instead."""

    short_options: Mapping[str, str] = field(default_factory=dict)
    """The full name of each option that has a short form, such as "learning_rate" for "lr"."""

    def is_for(self, settings: Collection[str]) -> bool:
        """Return whether a script with these settings does this program's work."""
        return all(name in settings for name in self.telltale_settings)

    def advice_for(self, option: str) -> str:
        """Return what to do in place of an option, or an empty text if the program has no such option."""
        full_name = self.short_options.get(option, option)
        return self.advice.get(full_name, "")


_CLOVE = Program(
    title="the original CLoVE program",
    script="pretrain_clove",
    telltale_settings=("positive_ratio",),
    advice={
        "data_dir": "Use --data.",
        "zip": "Leave it out, and give the zip file as --data.",
        "cache_mode": "Use --cache-in-memory, which is either on or off.",
        "arch": "Use --backbone.",
        "base_lr": "Use --base-learning-rate, which is also the rate for a batch of 256.",
        "warmup_epoch": "Use --warmup-epochs.",
        "grad_accumulation_steps": (
            "Use --gradient-accumulation-steps. It divides the batch and does not enlarge it, because --batch-size "
            "counts a whole step, over all processes."
        ),
        "crop": "For the area of a global view use --global-crop-area, with the smallest and the largest share.",
        "local_crops_number": "Use --local-crops.",
        "feature_dim": "Use --embedding-size.",
        "clove_momentum": "Use --teacher-momentum.",
        "clove_pos_ratio": "Use --positive-ratio.",
        "lamb": "Use --positive-weight.",
        "clove_attn_heads": "Use --attention-heads.",
        "attn_temp": (
            "Use --attention-temperature, and set --attention to normalized. The original ignores its temperature, so "
            "leave both out to train as it does."
        ),
        "attn_drop": "Use --attention-dropout. The original ignores its dropout, so leave it out to train as it does.",
        "print_freq": "Use --log-every-steps, which counts optimizer steps.",
        "save_freq": (
            "Use --keep-every-epochs for the checkpoints that are kept. Those for resuming follow --save-every-minutes."
        ),
        "auto_resume": "Leave it out: the same command always resumes its run.",
        "pretrained_model": "Use --weights. import_checkpoint.py converts a checkpoint of the original program.",
    },
)

_BARLOW_TWINS = Program(
    title="the original Barlow Twins programs",
    script="pretrain_barlow_twins",
    telltale_settings=("off_diagonal_weight",),
    advice={
        "workers": "Use --num-workers, which counts the workers of each process.",
        "learning_rate_weights": "Use --base-learning-rate, which is also the rate for a batch of 256.",
        "learning_rate_biases": (
            "Use --bias-learning-rate. The original's gradients shrink with its number of processes and ours do not, "
            "so divide its rate by that number."
        ),
        "lambd": "Use --off-diagonal-weight.",
        "projector": "Use --projector-widths, with one number for each layer, such as 2048 4096 8192.",
        "print_freq": "Use --log-every-steps.",
        "checkpoint_dir": "Use --output-dir.",
        "backbone_lr": (
            "Use --backbone-learning-rate. Here 0 freezes the backbone. The masked-face program ignores its value, so "
            "leave it out to train as that does."
        ),
        "dataset": "Use --pairs: one_per_identity for standard, and disjoint for new_sampler. --data names the images.",
    },
)

_MULTITASK = Program(
    title="the original PGT and TIT program",
    script="train_multitask",
    telltale_settings=("architecture", "task_weighting"),
    advice={
        "config_path": "Use --config, which also reads that program's YAML files.",
        "exp": "Use --output-dir, which names the run's whole folder.",
        "wandb_name": "Use --wandb-project.",
        "checkpoint": (
            "The same command again resumes a run, and --resume names another of its checkpoints. To start from a "
            "checkpoint of the original program, convert it with import_checkpoint.py and give it as --weights."
        ),
        "fp16": "Precision is the launcher's choice: use `accelerate launch --mixed_precision fp16`.",
        # The rest are keys of its YAML files. `--config` reads such a file whole, but they are no flags.
        "results_dir": "Use --output-dir, which names the run's own folder and not the one above it.",
        "arch": "Use --architecture: multi_decoder for md, and pgt or tit for tc.",
        "task_dict": "Use --tasks. In place of repeating a task, raise its weight, as in depth:weight=2.",
        "tr_batch": "Use --batch-size. It counts a whole step, so multiply by the original's number of processes.",
        "val_batch": "Use --eval-batch-size.",
        "nworkers": "Use --num-workers.",
        "backbone_type": "Use --backbone, such as swin_t. Prompts and adapters follow from --architecture.",
        "num_prompts": "Use --prompts for the encoder, and --decoder-prompts for the decoder.",
        "adapter_module": "Use --adapter: mix for MixTaskAdapter, and plain for Adapter.",
        "decoder_type": "Use --decoder: prompt for light_prompt_decoder, gate for task_gate_decoder, or fusion.",
        "depths": "Use --decoder-depths.",
        "num_heads": "Use --decoder-heads.",
        "window_size": "Use --decoder-window.",
        "mlp_ratio": "Use --decoder-mlp-ratio.",
        "drop_path_rate": "Use --decoder-drop-path for the decoder, and --drop-path for the encoder.",
        "drop_rate": "Use --decoder-dropout.",
        "attn_drop_rate": "Use --decoder-attention-dropout.",
        "task_ind_dim": "Use --task-vector-size.",
        "task_embed_dim": "Use --task-map-channels.",
        "head_type": "Use --head.",
        "max_epochs": "Use --epochs.",
        "max_iters": "Use --max-steps, in place of --epochs.",
        "eval_freq": "Use --eval-every-epochs. Checkpoints have their own interval, --save-every-minutes.",
        "lr": "Use --learning-rate.",
        "scheduler": "Use --schedule.",
        "grad_clip": "Use --max-gradient-norm. For no clipping leave it out, in place of giving 0.",
    },
)

_MULTITASK_TEST = Program(
    title="the original PGT and TIT test program",
    script="evaluate_multitask",
    telltale_settings=("odsf",),
    advice={
        "exp": "Use --weights, with the run's whole folder.",
        "results_dir": "Use --weights for the run's own folder, and --output-dir for its predictions.",
        "gpu_id": "The device is the launcher's choice: use `accelerate launch --gpu_ids`.",
        "evaluate": "Leave it out: the scores are always printed, and --json writes them to a file.",
        "save": "Use --output-dir, which then receives every prediction.",
    },
)

_TCA = Program(
    title="the original TCA programs",
    script="train_tca",
    telltale_settings=("bank_size", "key_momentum"),
    advice={
        "annotation_path": "Use --pairs.",
        "feature_path": "Use --data, which also takes the original's HDF5 file.",
        "model_path": "Use --output-dir.",
        "pca_components": "Leave it out: the width of the features is read from --data.",
        "output_dim": "Use --output-width. A transformer needs none, as it keeps the width of the features.",
        "num_layers": "Use --layers.",
        "num_clusters": "Use --clusters, and set --encoder to netvlad or nextvlad. The original ignores it.",
        "normalize_input": "Use --normalize-input, and set --encoder to netvlad or nextvlad. The original ignores it.",
        "neg_num": "Use --negatives.",
        "epochs": "Use --epochs.",
        "batch_sz": "Use --batch-size. It counts a whole step, so multiply by the original's number of processes.",
        "learning_rate": "Use --learning-rate. The original multiplies it by its number of processes, and we do not.",
        "weight_decay": "Use --weight-decay.",
        "padding_size": "Use --max-frames.",
        "random_sampling": "Use --random-frames.",
        "num_readers": "Leave it out: the original ignores it too. --num-workers sets how many workers read.",
        "num_workers": "Use --num-workers.",
        "moco_k": "Use --bank-size, which need not be a multiple of a step's negatives.",
        "moco_m": "Use --key-momentum.",
        "moco_t": "Use --temperature.",
        "print_freq": "Use --log-every-steps.",
        "fp16_allreduce": "Set --gradient-compression to fp16.",
        "use_adasum": "Use --adasum.",
        "wandb": "Use --wandb-project, with the name of a project.",
    },
    short_options={
        "ap": "annotation_path",
        "fp": "feature_path",
        "mp": "model_path",
        "pc": "pca_components",
        "od": "output_dim",
        "nl": "num_layers",
        "nc": "num_clusters",
        "ni": "normalize_input",
        "nn": "neg_num",
        "e": "epochs",
        "bs": "batch_sz",
        "lr": "learning_rate",
        "wd": "weight_decay",
        "ps": "padding_size",
        "rs": "random_sampling",
        "nr": "num_readers",
        "nw": "num_workers",
        "p": "print_freq",
    },
)

_SIZE_IS_STORED = "Leave it out: the encoder's sizes are read from --weights."

_TCA_EVALUATION = Program(
    title="the original TCA evaluation program",
    script="evaluate_retrieval",
    telltale_settings=("similarity", "max_frames", "pairs"),
    advice={
        "annotation_path": "Use --pairs.",
        "feature_path": "Use --data, which also takes the original's HDF5 file.",
        "model_path": "Use --weights. import_checkpoint.py converts a checkpoint of the original program.",
        "pca_components": _SIZE_IS_STORED,
        "output_dim": _SIZE_IS_STORED,
        "num_layers": _SIZE_IS_STORED,
        "num_clusters": _SIZE_IS_STORED,
        "padding_size": "Use --max-frames. It takes evenly spaced frames, and not a random stretch.",
        "random_sampling": "Leave it out: scores here never depend on chance. --max-frames limits a video's frames.",
        "metric": "Use --similarity. Its cosine ranks videos as the Euclidean distance does.",
        "use_comparator": "It has no counterpart, because the original comes without the comparator's weights.",
    },
)

PROGRAMS = (_CLOVE, _BARLOW_TWINS, _MULTITASK, _MULTITASK_TEST, _TCA, _TCA_EVALUATION)
