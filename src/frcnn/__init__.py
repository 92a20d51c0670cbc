"""A Faster R-CNN trainer that runs anywhere and never loses work."""
