"""One page per command. A training recipe says how it reads its data, and what a step is."""
