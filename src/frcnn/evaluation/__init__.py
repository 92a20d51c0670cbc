"""From detections and labels to figures: matching, the COCO and VOC protocols, mistakes, intervals and suspects."""
