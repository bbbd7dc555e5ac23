"""Many checkpoints at once: listing them, judging them and choosing one."""
