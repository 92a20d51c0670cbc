"""Fits a run's devices, nodes and batch to this machine and to the way its processes were started."""

import sys
from dataclasses import replace

import torch

from frcnn import shell, terminal
from frcnn.config.dotted import Config, lookup, updated
from frcnn.config.settings import Trainer, TrainSettings
from frcnn.errors import UserError
from frcnn.hardware.cluster import Cluster
from frcnn.hardware.devices import (
    check_own_device,
    checked_devices,
    choose_accelerator,
    devices_of,
    gpu_count,
    has_bfloat16,
)
from frcnn.legacy.model import is_legacy
from frcnn.runs.resuming import Plan
from frcnn.terminal import plural


def reset_device_settings(plan: Plan, typed: Config, cluster: Cluster | None) -> Plan:
    """`plan`, with defaults for the saved settings that only made sense where the run was before."""
    if plan.saved is None or plan.settings.ckpt_path == "auto":  # `auto` takes its placement from this command
        return plan
    trainer, defaults = plan.settings.trainer, Config()
    if cluster is None and trainer.num_nodes > 1:
        defaults |= {"trainer.num_nodes": 1, "trainer.devices": 1}
    is_several = cluster is not None and cluster.ranks_per_node > 1  # whatever trainer.devices says
    accelerator, _ = choose_accelerator(trainer.accelerator, "auto" if is_several else trainer.devices)
    if accelerator != TrainSettings(plan.saved.config).trainer.accelerator:
        defaults["trainer.devices"] = 1
        if accelerator == "cpu" and trainer.precision != "auto":
            defaults["trainer.precision"] = "32-true"
    if accelerator == "cuda" and str(trainer.precision).startswith("bf16") and _lacks_bfloat16():
        defaults["trainer.precision"] = "auto"
    defaults = {
        key: value for key, value in defaults.items() if key not in typed and lookup(plan.settings.plain, key) != value
    }
    for key, value in defaults.items():
        terminal.say(f"Using {key}={value} here; the run had {shell.override(key, lookup(plan.settings.plain, key))}.")
    return replace(plan, settings=plan.settings.updated(defaults), requested=updated(plan.requested, defaults))


def _lacks_bfloat16() -> bool:
    return not any(has_bfloat16(torch.device("cuda", index)) for index in range(gpu_count()))


def checked_trainer(settings: TrainSettings, typed: Config, cluster: Cluster | None) -> Trainer:
    """The `trainer` section as Lightning gets it."""
    trainer = settings.trainer
    if trainer.precision == "auto" and is_legacy(settings.model.plain):  # it trains as faster-rcnn.pytorch did
        trainer = trainer.updated({"precision": "32-true"})
    if cluster is not None:
        trainer = trainer.updated(_as_launched(trainer, typed, cluster))
    elif trainer.num_nodes > 1:
        raise UserError(
            f"trainer.num_nodes={trainer.num_nodes} needs a launcher, but neither torchrun nor srun started this.\n"
            "Start it with one of them on every machine (see docs/devices.md), or use trainer.num_nodes=1."
        )
    trainer = checked_devices(trainer)
    if sys.platform == "win32":
        _refuse_ddp(trainer, cluster)
    if cluster is not None or len(devices_of(trainer)) == 1:  # or else this process only launches the ranks
        check_own_device(trainer, 0 if cluster is None else cluster.local_rank)
    return trainer


def _as_launched(trainer: Trainer, typed: Config, cluster: Cluster) -> Config:
    devices = typed.get("trainer.devices")
    devices = devices if isinstance(devices, list) else cluster.ranks_per_node
    # The launcher has started the processes already, so `auto` may put several on the CPU.
    accelerator, why = choose_accelerator(trainer.accelerator, devices)
    if accelerator == "cuda" and gpu_count() < cluster.ranks_per_node:
        raise _too_few_gpus(cluster)
    launched: Config = {"devices": cluster.ranks_per_node, "num_nodes": cluster.nodes}
    for key, count in launched.items():
        asked = typed.get(f"trainer.{key}", count)
        if (len(asked) if isinstance(asked, list) else asked) not in (count, "auto", -1):
            raise UserError(
                f"{shell.override(f'trainer.{key}', asked)} disagrees with {cluster.launcher}, which started "
                f"{plural(cluster.ranks_per_node, 'process')} on each of {plural(cluster.nodes, 'node')}.\n"
                f"Use trainer.{key}={count}, or leave it out."
            )
    if why:
        terminal.say(f"trainer.accelerator=auto chose {why}.")
    return launched | {"devices": devices, "accelerator": accelerator}


def _too_few_gpus(cluster: Cluster) -> UserError:
    """No value of trainer.devices helps here. NCCL often fails between ranks that cannot see each other's GPUs."""
    ranks, seen = cluster.ranks_per_node, gpu_count()
    remedy = (
        f"Each task must see all of its node's GPUs: ask for --gpus-per-node={ranks} in place of --gpus-per-task, "
        f"or add --gpu-bind=none. If the node has no more, use --ntasks-per-node={seen}."
        if cluster.launcher == "srun"
        else f"Use --nproc-per-node={seen}, or trainer.accelerator=cpu."
    )
    return UserError(
        f"{cluster.launcher} started {ranks} processes on this node, which need a GPU each, "
        f"but this one sees {plural(seen, 'GPU')}.\n{remedy}"
    )


def _refuse_ddp(trainer: Trainer, cluster: Cluster | None) -> None:
    """On Windows, where PyTorch has no NCCL, and gloo can stall while it connects."""
    if cluster is None and len(devices_of(trainer)) == 1:
        if trainer.strategy != "auto":
            raise UserError(f"trainer.strategy={trainer.strategy} does not run on Windows.\nUse trainer.strategy=auto.")
        return
    one = "Use trainer.devices=1" if cluster is None else f"Start it without {cluster.launcher}"
    raise UserError(
        "training in several processes does not run on Windows, where PyTorch lacks NCCL.\n"
        f"{one}; a CPU run uses all cores as it is. For several GPUs, use Linux or WSL 2."
    )


def check_batch(settings: TrainSettings) -> None:
    batch_size, ranks = settings.data.batch_size, len(devices_of(settings.trainer)) * settings.trainer.num_nodes
    if batch_size % ranks:
        raise UserError(
            f"data.batch_size={batch_size} counts the images of all devices together, and {ranks} devices cannot "
            f"share it equally.\nUse data.batch_size={-(-batch_size // ranks) * ranks}, or another number of devices."
        )
