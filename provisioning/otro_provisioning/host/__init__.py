"""The keeper: the one program of ours that runs on each host."""
