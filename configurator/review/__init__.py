"""Jobs that users already have: launch scripts, lists of flags, and logs. Nothing is executed."""
