"""From conversations to token ids: messages, chat templates and tokenizers."""
