"""The COCO and VOC protocols, error analysis and the report."""
