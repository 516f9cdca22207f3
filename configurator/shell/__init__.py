"""A reader of bash that finds the command which starts Megatron. Nothing is executed."""
