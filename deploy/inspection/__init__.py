"""`baton inspect`: what a model's config files tell, without its weights or its tokenizer."""
