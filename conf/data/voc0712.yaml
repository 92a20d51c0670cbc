defaults: [default, _self_]

root: data/VOCdevkit
train: [VOC2007/trainval, VOC2012/trainval]
val: VOC2007/test
download: >-
  Get VOCtrainval_06-Nov-2007.tar, VOCtest_06-Nov-2007.tar and VOCtrainval_11-May-2012.tar from
  http://host.robots.ox.ac.uk/pascal/VOC/ and unpack all in data/, or set data.root to the VOCdevkit folder that you have.
