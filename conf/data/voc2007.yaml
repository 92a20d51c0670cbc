defaults: [default, _self_]

root: data/VOCdevkit
train: VOC2007/trainval
val: VOC2007/test
download: >-
  Get VOCtrainval_06-Nov-2007.tar and VOCtest_06-Nov-2007.tar from http://host.robots.ox.ac.uk/pascal/VOC/voc2007/
  and unpack both in data/, or set data.root to the VOCdevkit folder that you have.
