"""Images in rows: reading them, preparing them for a tower, and decoding them ahead of the step."""
