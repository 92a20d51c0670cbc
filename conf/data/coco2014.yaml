defaults: [default, _self_]

root: data/coco
train: train2014
val: val2014
download: >-
  Get train2014.zip, val2014.zip and annotations_trainval2014.zip from https://cocodataset.org
  and unpack all in data/coco/, or set data.root to the folder that holds annotations/.
