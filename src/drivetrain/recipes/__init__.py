"""One page per command. A training recipe says how it reads rows, and what a step is."""
