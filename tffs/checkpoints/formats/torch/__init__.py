"""torch.save and torch.distributed.checkpoint, which are both built on pickles."""
