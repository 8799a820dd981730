"""Pictures, and the templates of the pages that hold them."""
