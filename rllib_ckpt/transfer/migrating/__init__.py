"""From a checkpoint of the old API stack to an Algorithm on the new one."""
