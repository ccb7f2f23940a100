"""The context worker: it computes prompts and hands them off."""
