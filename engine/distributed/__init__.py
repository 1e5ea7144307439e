"""How ranks exchange tensors: not at all, through shared memory, or through torch.distributed."""
