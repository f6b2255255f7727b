"""`fsdp=True`: parameters, gradients and optimizer state sharded over the workers, on torch's `fully_shard`."""
