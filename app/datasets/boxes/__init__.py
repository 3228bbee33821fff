"""Where the objects are: from a table, COCO, Pascal VOC, YOLO or masks. A module for each."""
