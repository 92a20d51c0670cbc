defaults: [default, _self_]

root: data/coco
train: train2017
val: val2017
download: >-
  Get train2017.zip, val2017.zip and annotations_trainval2017.zip from https://cocodataset.org
  and unpack all in data/coco/, or set data.root to the folder that holds annotations/.
