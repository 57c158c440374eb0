"""`train` and `resume`: assemble local or distributed training components."""
