"""Languages, prompts, the tree search and its pairs. The search sees plain functions, not torch."""
