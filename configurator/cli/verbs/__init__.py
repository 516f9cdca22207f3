"""One module for each verb of the command, and the parts that only that verb uses."""
