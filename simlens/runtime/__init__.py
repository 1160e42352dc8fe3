"""What every stage needs and no physics: batches, settings, seeds, devices, shards, storage and tables."""
