"""Files and chat templates become examples; packing turns those into flat batches."""
