"""One module per format. Each has `parse_blocks(blocks, settings, context)`, which yields tables."""
