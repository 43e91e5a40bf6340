"""Images with annotations in COCO's format as a source for packing."""
