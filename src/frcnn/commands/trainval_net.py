"""frcnn trainval_net"""

from frcnn.cli.app import run_app
from frcnn.commands import train
from frcnn.legacy.trainval_net import train_overrides

HELP = """
Take the flags of faster-rcnn.pytorch's trainval_net.py, print the equal train.py command, and run it.

Examples:
  frcnn trainval_net --dataset pascal_voc --net res101 --bs 4 --lr 4e-3 --lr_decay_step 8 --epochs 10 --cuda
  frcnn trainval_net --dataset coco --net res101 --r true --checkepoch 2 --checkpoint 234531 --dry-run

Flags:
  --dataset pascal_voc|pascal_voc_0712|coco   --net vgg16|res101   --ls   --cag
  --bs N   --nw N   --cuda (without it: the CPU)   --mGPUs
  --o sgd|adam   --lr R   --lr_decay_step N   --lr_decay_gamma G   --start_epoch N   --epochs N
  --r true   --checksession N   --checkepoch N   --checkpoint N
  --save_dir DIR   --s N   --disp_interval N   --checkpoint_interval N   --use_tfb
  --dry-run    only print the command
  KEY=VALUE    any setting of `frcnn train`; it wins over the flags

Data and Caffe backbones are looked for under data/, checkpoints under models/. docs/migration.md says more.
"""


def main(arguments: list[str]) -> None:
    if (overrides := train_overrides(arguments)) is not None:
        run_app("train", train, overrides)
