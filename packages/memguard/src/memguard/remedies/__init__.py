"""What is done before and after an audit: planting canaries, cleaning data, comparing reports."""
