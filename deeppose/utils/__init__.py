"""Files, hashing, threads, progress bars and array records. Nothing here is specific to poses."""
