"""The `Backbone` that runs a transformers model as it is, and all else that builds one of transformers' models."""
